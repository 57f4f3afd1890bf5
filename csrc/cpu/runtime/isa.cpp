#include "cpu/runtime/isa.h"

#include <array>
#include <atomic>
#include <chrono>
#include <stdexcept>

#include "cpu/runtime/team.h"
#include "platform/features.h"

namespace fastrnn::cpu {

const Index kCachedBytes = platform::level2_bytes() / 4 * 3;

namespace {

constexpr Index kRoundingStackBytes = 448 << 10;

struct Isa {
  const char* name;
  const KernelTable* table = nullptr;  // null if this processor or build lacks the set
  Kernels<float> tf32, bf16, int8;
};

// Where the processor lacks a format, a more precise one serves.
Isa isa_of(const char* name, const KernelTable& table, const IntegerTable* integers) {
  Isa isa{name, &table, table.float32, table.float32, table.float32};
  if (!integers) return isa;
  isa.int8.integers = &integers->int8;
  isa.int8.stack_bytes = kRoundingStackBytes;
  if (!integers->multiply_int16) return isa;
  isa.tf32.integers = &integers->int16;
  isa.tf32.multiply = integers->multiply_int16;
  isa.tf32.stack_bytes = kRoundingStackBytes;
  isa.bf16 = isa.tf32;
  return isa;
}

// Made at load time and never destroyed, like all of the back end's statics: a fork could catch
// another thread making one, and a daemon thread may read it while the process exits.
const std::array<Isa, 3> all_isas = [] {
  std::array<Isa, 3> list{{{"avx512"}, {"avx2"}, isa_of("baseline", kTable_baseline, nullptr)}};
  [[maybe_unused]] const platform::Features has = platform::features();
#ifdef FASTRNN_X86_TABLES
  if (has.avx2) {
    list[1] = isa_of("avx2", kTable_avx2, has.avx_vnni ? &kTable_avx_vnni : &kTable_avx2_integers);
  }
  // Without VNNI, AVX-512's integer products are no faster than its floats.
  if (has.avx512) {
    list[0] = isa_of("avx512", kTable_avx512, has.avx512_vnni ? &kTable_avx512_vnni : nullptr);
  }
  if (has.avx512_bf16) {
    Kernels<float>& bf16 = list[0].bf16 = kTable_avx512.float32;
    bf16.pack = pack_bf16;
    bf16.multiply = multiply_bf16;
    bf16.packed_layout = Matrix<float>::kPairs;
    bf16.stack_bytes = kRoundingStackBytes;
  }
#elif defined(FASTRNN_ARM_TABLES)
  if (has.dotprod) list[2] = isa_of("baseline", kTable_baseline, &kTable_dotprod);
#endif
  return list;
}();

const Isa* best_up_to(const std::string& cap) {
  bool allowed = false;
  for (const Isa& isa : all_isas) {
    allowed |= cap == isa.name;
    if (allowed && isa.table) return &isa;
  }
  throw std::invalid_argument("FASTRNN_ISA must be avx512, avx2 or baseline, got '" + cap + "'");
}

std::atomic<const Isa*> current{best_up_to("avx512")};

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : all_isas) {
    if (isa.table) names.push_back(isa.name);
  }
  return names;
}

void set_isa(const std::string& cap) { current = best_up_to(cap); }
std::string current_isa() { return current.load()->name; }
const KernelTable& current_table() { return *current.load()->table; }

const Kernels<float>& rounding_kernels(Precision precision) {
  const Isa& isa = *current.load();
  return precision == Precision::kTf32   ? isa.tf32
         : precision == Precision::kBf16 ? isa.bf16
                                         : isa.int8;
}

double measure_peak(DType dtype) {
  const auto burn =
      dtype == DType::kFloat32 ? current_table().float32.burn : current_table().float64.burn;
  const int threads = thread_count();
  std::vector<double> operations(threads);
  std::chrono::duration<double> elapsed;
  with_team(threads, [&](Team& team) {
    team.run(threads, [&](Index) { burn(1 << 20); });  // wakes the workers
    const auto start = std::chrono::steady_clock::now();
    team.run(threads, [&](Index task) { operations[task] = burn(1 << 23); });
    elapsed = std::chrono::steady_clock::now() - start;
  });
  return operations[0] * threads / elapsed.count() / 1e9;
}

}  // namespace fastrnn::cpu
