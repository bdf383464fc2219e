// The device. Each file gives it the methods that make that file's objects.
#pragma once

#include "objects.h"

namespace stand_in {

struct Device : Body {
  static constexpr auto class_name = "MTLDevice";
};

struct Size {
  UInteger width;
  UInteger height;
  UInteger depth;
};

}  // namespace stand_in
