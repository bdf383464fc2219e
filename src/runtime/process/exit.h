// What happens when the process ends.
#pragma once

namespace ferrule::detail {

/// Arranges that at exit work in flight ends or is cancelled, a capture is completed and the
/// profile is printed if that was asked for. Exit handlers run latest first, so call it again after
/// opening a library whose own handlers would pull the ground from under that work.
void finish_work_at_exit();

}  // namespace ferrule::detail
