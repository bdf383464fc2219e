// Every op on arrays.
//
// An op checks its arguments when it is called, and computes nothing. A negative axis counts from
// the end. An axis or integer index that does not exist throws OutOfRange; any other unfit shape,
// dtype or value throws InvalidArgument. The last argument says where the op runs.
#pragma once

#include "ferrule/ops/convolutions.h"
#include "ferrule/ops/counting.h"
#include "ferrule/ops/creation.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/indexing.h"
#include "ferrule/ops/matrices.h"
#include "ferrule/ops/operators.h"
#include "ferrule/ops/products.h"
#include "ferrule/ops/quantized.h"
#include "ferrule/ops/reductions.h"
#include "ferrule/ops/scans.h"
#include "ferrule/ops/shapes.h"
#include "ferrule/ops/sorting.h"
