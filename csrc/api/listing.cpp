#include "api/listing.h"

#include <bit>
#include <bitset>
#include <charconv>

#include "api/array.h"

namespace fastrnn::api {
namespace {

constexpr Index kMaxValues = UINT16_MAX;

// What a value may be used for.
enum class Role {
  kPlain,
  kInput,     // x
  kOutput,    // y, or the gradient of x
  kUpstream,  // the gradient of y
  kNow,
  kNext,
  kVector
};

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  Program read() && {
    declare();
    read_pass(program_.forward);
    backward_ = true;
    read_pass(program_.backward);
    require(rest_.empty(), "has an unknown statement");
    program_.interpreted = true;
    complete(program_);
    return std::move(program_);
  }

 private:
  struct Facts {
    Role role = Role::kPlain;
    bool backward = false;  // the pass that it belongs to, unless it is plain, x or a vector
    bool written = false;
  };

  // Words and numbers.

  void require(bool condition, const char* fault) const {
    if (condition) return;
    throw std::invalid_argument(std::string("program ") + fault + ", before '" +
                                std::string(rest_.substr(0, 40)) + "'");
  }

  bool accept(std::string_view word) {
    if (!rest_.starts_with(word) || rest_.substr(word.size(), 1) != ",") return false;
    rest_.remove_prefix(word.size() + 1);
    return true;
  }

  void expect(std::string_view word) { require(accept(word), "lacks a statement"); }

  Index integer(Index low, Index high) {
    Index number = 0;
    const char* const limit = rest_.data() + rest_.size();
    const auto [end, error] = std::from_chars(rest_.data(), limit, number);
    require(error == std::errc{} && end < limit && *end == ',', "lacks a number");
    require(low <= number && number <= high, "has a number out of range");
    rest_ = {end + 1, limit};
    return number;
  }

  double real() { return std::bit_cast<double>(integer(INT64_MIN, INT64_MAX)); }
  Index width() { return integer(1, kMaxWidth); }

  // Declarations.

  Id add_value(Index units, Role role, bool backward = false) {
    require(program_.values.size() < kMaxValues, "has too many values");
    program_.values.push_back({units});
    facts_.push_back({role, backward});
    return Id(program_.values.size() - 1);
  }

  void add_param(Index rows, Index columns) {
    program_.params.push_back({'p' + std::to_string(program_.params.size()), rows, columns});
  }

  void declare() {
    Pass &forward = program_.forward, &backward = program_.backward;
    expect("input");
    Index units = width();
    forward.input = add_value(units, Role::kInput);
    backward.input = add_value(units, Role::kOutput, true);
    expect("output");
    units = width();
    forward.outputs = {add_value(units, Role::kOutput)};
    backward.outputs = {add_value(units, Role::kUpstream, true)};
    for (;;) {
      if (accept("state")) {
        program_.states.push_back({'s' + std::to_string(program_.states.size()), units = width()});
        for (const bool back : {false, true}) {
          (back ? backward : forward)
              .states.push_back(
                  {add_value(units, Role::kNow, back), add_value(units, Role::kNext, back)});
        }
      } else if (accept("value")) {
        add_value(width(), Role::kPlain);
      } else if (accept("vector")) {
        const Id id = add_value(units = width(), Role::kVector);
        program_.values[id].param = int(program_.params.size());
        add_param(units, 0);
      } else if (accept("matrix")) {
        units = width();
        add_param(units, width());
      } else {
        return require(!program_.states.empty(), "has no state");
      }
    }
  }

  // Operands.

  Id value(bool writes, bool in_stage) {
    const Id id = Id(integer(1, program_.values.size() - 1));
    Facts& facts = facts_[id];
    const bool own = facts.backward == backward_;
    const auto allowed = [&] {
      switch (facts.role) {
        case Role::kPlain:
          return writes ? own || !facts.written : facts.written;
        case Role::kInput:
          return !writes;
        case Role::kOutput:
          return writes && own && (in_stage || backward_);
        case Role::kUpstream:
          return !writes && own && in_stage;
        case Role::kNow:
          return !writes && own && in_step_;
        case Role::kNext:
          return writes && own && in_step_;
        default:
          return !writes && in_stage;
      }
    };
    require(allowed(),
            writes ? "writes a value that it must not" : "reads a value that is not there");
    if (writes) facts.written = true, facts.backward = backward_;
    return id;
  }

  Index width_of(Id id) const { return program_.values[id].units; }

  // A vector has no columns.
  int param(Index rows, Index columns, bool optional = false) {
    const int i = int(integer(optional ? kNone : 0, Index(program_.params.size()) - 1));
    require(
        i == kNone || (program_.params[i].rows == rows && program_.params[i].columns == columns),
        "has a parameter of another shape");
    return i;
  }

  // Phases.

  void read_pass(Pass& pass) {
    for (const auto& [name, phases] :
         {std::pair{"before", &pass.before}, {"step", &pass.step}, {"after", &pass.after}}) {
      expect(name);
      in_step_ = phases == &pass.step;
      while (const std::optional<Phase> phase = read_phase()) {
        require(!phase->is_sum() || phases == &program_.backward.after, "has a sum out of place");
        phases->push_back(*phase);
      }
    }
    for (const Carried state : pass.states) {
      require(facts_[state.next].written, "does not carry a state on");
    }
  }

  std::optional<Phase> read_phase() {
    if (accept("stage")) return read_stage();
    std::optional<Op> op;
    for (const auto& [word, kind] : {std::pair{"product", Op::kProduct},
                                     {"back_product", Op::kBackProduct},
                                     {"row_sum", Op::kRowSum},
                                     {"outer_sum", Op::kOuterSum},
                                     {"column_sum", Op::kColumnSum}}) {
      if (!op && accept(word)) op = kind;
    }
    if (!op) return {};
    Phase phase{*op};
    const Index from = width_of(phase.slots[kFrom] = value(false, false));
    if (phase.is_sum()) {
      if (op == Op::kOuterSum) phase.slots[kOther] = value(false, false);
      phase.weight = param(from, width_of(phase.slots[kOther]));
      return phase;
    }
    const Index to = phase.units = width_of(phase.slots[kTo] = value(true, false));
    phase.written = 1ull << kTo;
    require(phase.slots[kTo] != phase.slots[kFrom], "writes what it reads");
    if (op == Op::kRowSum) require(to == 1, "sums into a wide value");
    if (op == Op::kBackProduct) phase.weight = param(from, to);
    if (op == Op::kProduct) phase.weight = param(to, from), phase.bias = param(to, 0, true);
    return phase;
  }

  Phase read_stage() {
    Phase phase{.op = Op::kInterpreted, .units = width()};
    std::bitset<kMaxRegisters> filled;
    const auto source = [&] {
      const auto i = std::uint8_t(integer(0, kMaxRegisters - 1));
      require(filled[i], "reads an empty register");
      return i;
    };
    while (const std::optional<Operation> operation = accept_operation()) {
      Instruction& it = phase.code.emplace_back(Instruction{*operation});
      const bool stores = operation == Operation::kStore;
      if (stores) it.a = source();
      if (!stores) it.to = std::uint8_t(integer(0, kMaxRegisters - 1));
      if (int(*operation) < kArithmetic) {
        std::uint8_t* const operands[] = {&it.a, &it.b, &it.c};
        for (int i = 0; i < 3; ++i) *operands[i] = i < operands_of(*operation) ? source() : it.a;
      } else if (operation == Operation::kNumber) {
        it.number = real();
      } else if (operation == Operation::kDraw) {
        it.mask = {int(integer(0, INT32_MAX)), std::uint32_t(integer(0, UINT32_MAX)), real()};
        it.layer = int(integer(0, kMaxWidth)), it.each_step = integer(0, 1);
        it.column = int(integer(0, 2 * kMaxWidth));
        program_.masks.push_back(it.mask);
      } else {
        it.value = value(stores, true);
        const Index units = operation == Operation::kSpread ? 1 : phase.units;
        it.column = int(integer(0, width_of(it.value) - units));
      }
      if (!stores) filled[it.to] = true;
      phase.registers = std::max(phase.registers, it.to + 1);
    }
    require(!phase.code.empty(), "has an empty stage");
    return phase;
  }

  std::optional<Operation> accept_operation() {
    for (std::size_t i = 0; i < std::size(kOperationNames); ++i) {
      if (accept(kOperationNames[i])) return Operation(i);
    }
    return {};
  }

  std::string_view rest_;
  Program program_;
  std::vector<Facts> facts_{1};
  bool backward_ = false, in_step_ = false;
};

}  // namespace

Program read_listing(std::string_view text) { return Reader(text).read(); }

}  // namespace fastrnn::api
