// The list of cells, and that of all compiled stages. See docs/adding-a-cell.md.
#pragma once

#include "cells/activations.h"
#include "cells/basic.h"
#include "cells/elman.h"
#include "cells/gru.h"
#include "cells/lstm.h"

namespace fastrnn {

using Cells = List<Elman, Lstm, Gru, GruResetBefore>;

template <class... Cell>
constexpr auto stages_of(List<Cell...>) {
  return (BasicStages{} + ... +
          (typename Cell::Forward{} + typename Cell::Backward{} + typename Cell::Extra{}));
}

using Stages = decltype(stages_of(Cells{}));

}  // namespace fastrnn
