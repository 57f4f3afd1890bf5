// A program from its listing, which is how Python hands over a traced cell. A listing is words and
// integers with a comma after each, and each word starts a statement.
//
// Declarations come first. Values are numbered from 1, and parameters from 0, as they are made:
//
//   input W, output W   the first two statements: x and its gradient, y and its gradient
//   state W             as a step finds and leaves it, then the gradient as it is found and left
//   value W             any other value
//   vector W            a parameter, and a value that stands for it in every row
//   matrix R C          a parameter
//
// Then come the forward and the backward pass, each as `before`, `step` and `after` with their
// phases. core/program.h has their meanings:
//
//   product FROM TO MATRIX VECTOR   VECTOR is the bias, or -1
//   back_product FROM TO MATRIX
//   row_sum FROM TO
//   outer_sum FROM OTHER MATRIX
//   column_sum FROM VECTOR
//   stage UNITS                     and its instructions, of which R, A, B and C are registers:
//     load R VALUE COLUMN, spread R VALUE COLUMN, store A VALUE COLUMN
//     number R BITS                 the bits of a double
//     draw R STREAM THRESHOLD BITS LAYER EACH_STEP COLUMN
//     add R A B                     and so on: see cells/operations.h
#pragma once

#include <string_view>

#include "core/program.h"

namespace fastrnn::api {

// Throws std::invalid_argument for any listing whose program could leave its own memory.
Program read_listing(std::string_view text);

}  // namespace fastrnn::api
