// The submodule `fft`.
#include "ferrule/fft.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

fft::Norm norm_named(const std::string& name) {
  if (name == "backward") return fft::Norm::Backward;
  if (name == "ortho") return fft::Norm::Ortho;
  if (name == "forward") return fft::Norm::Forward;
  throw InvalidArgument("fft: the norm is 'backward', 'ortho' or 'forward', not '" + name + "'.");
}

std::optional<Shape> lengths_of(ShapeArgument lengths) {
  return lengths.object.is_none() ? std::nullopt : std::optional<Shape>(lengths);
}

/// Its forms for one axis, two, and any number.
void def_transforms(nb::module_& m, const std::string& name, decltype(&fft::fftn) op,
                    const std::string& what) {
  const auto transform = [op](const Array& a, ShapeArgument lengths, AxesArgument axes,
                              const std::string& norm, StreamArgument s) {
    return op(a, {axes, lengths_of(lengths), norm_named(norm)}, s);
  };
  const auto norm = "norm"_a = "backward";
  const std::string fit = " The signal is cut or filled with zeros to the length ";
  m.def(name.c_str(), transform, "a"_a, "n"_a = nb::none(), "axis"_a = -1, norm, stream_keyword(),
        (what + ", along one axis." + fit + "`n`.").c_str());
  m.def((name + "2").c_str(), transform, "a"_a, "s"_a = nb::none(),
        "axes"_a.none() = nb::make_tuple(-2, -1), norm, stream_keyword(),
        (what + ", along two axes." + fit + "in `s`.").c_str());
  m.def((name + "n").c_str(), transform, "a"_a, "s"_a = nb::none(), "axes"_a = nb::none(), norm,
        stream_keyword(), (what + ", by default along all axes." + fit + "in `s`.").c_str());
}

void def_frequencies(nb::module_& m, const char* name, decltype(&fft::fftfreq) op,
                     const char* doc) {
  m.def(
      name,
      [op](std::int64_t count, double spacing, StreamArgument s) { return op(count, spacing, s); },
      "n"_a, "d"_a = 1.0, stream_keyword(), doc);
}

void def_shift(nb::module_& m, const char* name, decltype(&fft::fftshift) op, const char* doc) {
  m.def(
      name, [op](const Array& a, AxesArgument axes, StreamArgument s) { return op(a, axes, s); },
      "a"_a, "axes"_a = nb::none(), stream_keyword(), doc);
}

void bind_short_time(nb::module_& m) {
  using Size = std::optional<std::int64_t>;
  using Window = const std::optional<Array>&;
  const auto hop = "hop_length"_a = nb::none();
  const auto window_size = "win_length"_a = nb::none();
  const auto window = "window"_a = nb::none();
  m.def(
      "stft",
      [](const Array& x, std::int64_t size, Size step, Size width, Window weights, bool center,
         const std::string& mode, const std::string& norm, std::optional<bool> onesided,
         StreamArgument s) {
        return fft::stft(x, size, {step, weights, width, center, norm_named(norm), onesided},
                         read_pad_mode(mode), s);
      },
      "x"_a, "n_fft"_a = 2048, hop, window_size, window, "center"_a = true,
      "pad_mode"_a = "reflect", "norm"_a = "backward", "onesided"_a = nb::none(), stream_keyword(),
      "The transform of each frame of `n_fft` samples along the last axis, as (..., frequencies, "
      "frames).\n\n"
      "Frames start `hop_length` apart, by default a quarter of one. The window, by default "
      "`win_length` ones, lies in the middle of a frame. With `center` the signal is first "
      "extended by half a frame at each end.");
  m.def(
      "istft",
      [](const Array& spectra, Size size, Size step, Size width, Window weights, bool center,
         const std::string& norm, std::optional<bool> onesided, Size length, StreamArgument s) {
        return fft::istft(spectra, size, {step, weights, width, center, norm_named(norm), onesided},
                          length, s);
      },
      "stft_matrix"_a, "n_fft"_a = nb::none(), hop, window_size, window, "center"_a = true,
      "norm"_a = "backward", "onesided"_a = nb::none(), "length"_a = nb::none(), stream_keyword(),
      "The real signal that `stft` took these spectra from, cut or filled with zeros to `length`.");
}

}  // namespace

void bind_fft(nb::module_& core) {
  nb::module_ m = core.def_submodule("fft", "Discrete Fourier transforms, in single precision.");
  def_transforms(m, "fft", fft::fftn, "The Fourier transform");
  def_transforms(m, "ifft", fft::ifftn, "The inverse Fourier transform");
  def_transforms(m, "rfft", fft::rfftn, "The first half of a real signal's Fourier transform");
  def_transforms(m, "irfft", fft::irfftn,
                 "The real signal that has this half of a Fourier transform");
  bind_short_time(m);
  def_frequencies(m, "fftfreq", fft::fftfreq,
                  "The frequency of each term of `fft`, for n samples that lie d apart.");
  def_frequencies(m, "rfftfreq", fft::rfftfreq,
                  "The frequency of each term of `rfft`, for n samples that lie d apart.");
  def_shift(m, "fftshift", fft::fftshift, "Moves the term of frequency 0 to the middle.");
  def_shift(m, "ifftshift", fft::ifftshift, "The inverse of `fftshift`.");
}

}  // namespace ferrule::python
