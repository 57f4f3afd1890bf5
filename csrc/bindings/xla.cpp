// The two ways into a pass: XLA's call, and the rehearsal of it while JAX traces.
#include "bindings/xla.h"

#include <cstring>
#include <numeric>

#include "platform/pages.h"

namespace fastrnn::xla {
namespace {

// XLA takes its memory from malloc at each run, and large blocks often come fresh from the system.
// Faults on small pages would add 40% to a call. Below this size, no huge page need fit.
constexpr Index kLargeBytes = 2 * platform::kHugePage;

thread_local bool running = false;

void require(bool condition, const char* rule) {
  if (!condition) throw std::runtime_error(rule);
}

std::span<const Buffer* const> buffers_of(const Buffers& all) {
  require(std::count(all.kinds, all.kinds + all.count, kBufferKind) == all.count,
          "operands and results must be arrays");
  return {all.items, std::size_t(all.count)};
}

Index bytes_of(const Buffer& buffer) {
  const Index each = size_of(known_type(buffer.type, &KnownType::type).dtype);
  return std::accumulate(buffer.sizes, buffer.sizes + buffer.rank, each, std::multiplies{});
}

void execute(const CallFrame& frame) {
  const Attributes& attributes = frame.attributes;
  require(attributes.count == 1 && attributes.kinds[0] == kStringKind,
          "the options must be one text");
  const auto* text = static_cast<const Text*>(attributes.values[0]);
  const std::string_view options(text->data, text->size);

  const auto results = buffers_of(frame.results);
  std::size_t taken = 0;
  const auto allocate = [&](const api::Shape& shape, DType dtype) {
    const Buffer* result = taken < results.size() ? results[taken++] : nullptr;
    require(result && result->type == known_type(dtype, &KnownType::dtype).type &&
                std::equal(shape.sizes, shape.sizes + shape.rank, result->sizes,
                           result->sizes + result->rank),
            "this call was traced by another build, or for another instruction set");
    const Index bytes = bytes_of(*result);
    if (bytes >= kLargeBytes) platform::prefer_huge_pages(result->data, bytes);
    return or_somewhere(result->data);
  };
  try {
    run_pass(options, buffers_of(frame.operands), std::ref(allocate), true);
  } catch (const std::invalid_argument&) {
    if (!fails_with_nan(options)) throw;
    // All ones make a NaN of any float, and a tape that fails its backward pass in turn.
    for (const Buffer* result : results) {
      std::memset(or_somewhere(result->data), 0xff, bytes_of(*result));
    }
  }
}

Error* error(const CallFrame& frame, Code code, const char* message) {
  ErrorArguments arguments{{sizeof arguments}, message, code};
  return frame.api->create_error(&arguments);
}

}  // namespace

Error* handler(CallFrame* frame) {
  // XLA asks this when the handler is registered, and refuses a version that it does not serve.
  if (Extension* asked = frame->head.extension; asked && asked->kind == kMetadataExtension) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(asked)->metadata;
    metadata.version = {{sizeof(Version)}, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  Error* failure = nullptr;
  running = true;
  try {
    execute(*frame);
  } catch (const std::logic_error& bad) {
    failure = error(*frame, kInvalidArgument, bad.what());
  } catch (const std::bad_alloc& full) {
    failure = error(*frame, kResourceExhausted, full.what());
  } catch (const std::exception& other) {
    failure = error(*frame, kInternal, other.what());
  }
  running = false;
  return failure;
}

bool is_running() { return running; }

std::vector<Signature> results_of(std::string_view options,
                                  const std::vector<Signature>& operands) {
  std::vector<Buffer> buffers;
  std::vector<const Buffer*> addresses;
  buffers.reserve(operands.size());
  for (const auto& [type, sizes] : operands) {
    buffers.push_back({.type = known_type(type, &KnownType::name).type,
                       .rank = Index(sizes.size()),
                       .sizes = sizes.data()});
    addresses.push_back(&buffers.back());
  }
  std::vector<Signature> results;
  const auto note = [&](const api::Shape& shape, DType dtype) {
    results.emplace_back(api::name_of(dtype), std::vector(shape.sizes, shape.sizes + shape.rank));
    return or_somewhere(nullptr);
  };
  run_pass(options, addresses, note, false);
  return results;
}

}  // namespace fastrnn::xla
