// Gated recurrent unit: h' = (1 - z)·n + z·h. The reset gate r scales n's recurrent part after the
// product, or h before it.
#pragma once

#include "cells/stage.h"

namespace fastrnn {

struct GruUpdate : CellDefaults {
  static constexpr int kBlocks = 3;
  enum { kR, kZ, kN, kRecurrentN };

  template <class Unit, class V>
  static FASTRNN_INLINE void update(Unit& u, V before_n) {
    const V z = u.gate(preactivation(u, kZ)), n = u.activation(before_n);
    if (u.has(kGates)) u.store(kGates, z, kZ), u.store(kGates, n, kN);
    finish_step(u, (1 - z) * n + z * u.load(kState));
  }

  // The gradients of what z and n were made from.
  template <class Unit, class V>
  static FASTRNN_INLINE void update_grad(Unit& u, V& dz, V& dn) {
    const V z = u.load(kGates, kZ), n = u.load(kGates, kN), dh = upstream_grad(u);
    dz = u.gate_grad(z, dh * (u.load(kSaved) - n));
    dn = u.activation_grad(n, dh * (1 - z));
    u.store(grad(kState), dh * z);
    u.store(grad(kFromInput), dz, kZ);
    u.store(grad(kFromInput), dn, kN);
  }
};

struct Gru : GruUpdate {
  static constexpr const char* kName = "gru";
  static constexpr int kGateBlocks = 4;
  static constexpr bool kSplitsGrads = true;

  struct Step {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      const auto r = u.gate(preactivation(u, kR)), recurrent_n = u.load(kFromState, kN);
      update(u, u.load(kFromInput, kN) + r * recurrent_n);
      if (u.has(kGates)) u.store(kGates, r, kR), u.store(kGates, recurrent_n, kRecurrentN);
    }
  };

  struct StepGrad {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      const auto r = u.load(kGates, kR), recurrent_n = u.load(kGates, kRecurrentN);
      decltype(u.load(kGates)) dz, dn;
      update_grad(u, dz, dn);
      const auto dr = u.gate_grad(r, dn * recurrent_n);
      u.store(grad(kFromInput), dr, kR);
      u.store(grad(kFromState), dr, kR);
      u.store(grad(kFromState), dz, kZ);
      u.store(grad(kFromState), dn * r, kN);
    }
  };

  using Forward = List<Step>;
  using Backward = List<StepGrad>;
};

struct GruResetBefore : GruUpdate {
  static constexpr const char* kName = "gru_reset_before";
  static constexpr bool kHasOneProduct = false;
  static constexpr int kGateBlocks = 3;

  // From h in kFrom to what W_hn multiplies.
  struct Reset {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      const auto r = u.gate(preactivation(u, kR));
      if (u.has(kGates)) u.store(kGates, r, kR);
      u.store(kTo, r * u.load(kFrom));
    }
  };

  // From the gradient of that in kFrom, and h in kOther.
  struct ResetGrad {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      const auto r = u.load(kGates, kR), dproduct = u.load(kFrom);
      u.store(grad(kFromInput), u.gate_grad(r, dproduct * u.load(kOther)), kR);
      u.store(kTo, dproduct * r + load_or_zero(u, kAddend));
    }
  };

  struct Step {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      update(u, preactivation(u, kN));
    }
  };

  struct StepGrad {
    template <class Unit>
    static FASTRNN_INLINE void run(Unit& u) {
      decltype(u.load(kGates)) dz, dn;
      update_grad(u, dz, dn);
    }
  };

  using Forward = List<Step>;
  using Backward = List<StepGrad>;
  using Extra = List<Reset, ResetGrad>;
};

}  // namespace fastrnn
