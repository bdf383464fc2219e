#include "ferrule/version.h"

namespace ferrule {

std::string_view version() { return FERRULE_VERSION; }
std::string_view mlx_version() { return "0.32.5"; }

}  // namespace ferrule
