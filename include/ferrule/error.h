// The exceptions that ferrule throws.
#pragma once

#include <stdexcept>
#include <string>

namespace ferrule {

/// The base of every exception that ferrule throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  [[nodiscard]] virtual bool is_oom() const noexcept { return false; }
};

/// A shape, dtype or value that the call cannot take. ValueError in Python.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An index that does not exist. IndexError in Python.
class OutOfRange : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// An axis that does not exist. In Python it is both an IndexError and a ValueError.
class AxisError : public OutOfRange {
 public:
  using OutOfRange::OutOfRange;
};

/// A size too large to represent. OverflowError in Python.
class SizeOverflow : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The memory limit or the system refused a request. Every array is still valid afterwards, and
/// the same call succeeds once there is room.
class OutOfMemory : public Error {
 public:
  using Error::Error;
  [[nodiscard]] bool is_oom() const noexcept override { return true; }
};

/// A file that is missing, unreadable or damaged.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A back end that is absent, or a device that failed.
class BackendError : public Error {
 public:
  using Error::Error;
};

/// The kernel library has no kernel of that name.
class MissingKernel : public BackendError {
 public:
  using BackendError::BackendError;
};

/// A kernel that does not compile or load. The message has its name and the compiler's output.
class PipelineError : public BackendError {
 public:
  using BackendError::BackendError;
};

/// There is no kernel library, or it does not load.
class LibraryError : public BackendError {
 public:
  using BackendError::BackendError;
};

}  // namespace ferrule
