#include "runtime/profile/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/sizes.h"
#include "runtime/profile/html.h"

namespace ferrule::detail {
namespace {

using html::time_text;

/// In the order of `Event`.
constexpr std::array<std::string_view, 4> event_colours{"limit", "ink", "fitted", "spilled"};

std::string_view colour_of(Event event) { return event_colours[static_cast<int>(event)]; }

std::string key(std::string_view colour, std::string_view name) {
  return fmt::format(R"html(<span><i style="background:var(--{})"></i>{}</span>)html", colour,
                     name);
}

/// 1, 2 or 5 times a power of ten, so that `range` has at most `count` of them.
double tick_for(double range, int count) {
  const double power = std::pow(10, std::floor(std::log10(range / count)));
  for (const double factor : {1, 2, 5}) {
    if (power * factor * count >= range) return power * factor;
  }
  return power * 10;
}

class Chart {
 public:
  Chart(const Report::Memory& memory, double column_seconds)
      : memory_(memory), seconds_(column_seconds * static_cast<double>(memory.columns.size())) {
    std::size_t highest = 1;
    for (const Report::Column& column : memory.columns)
      highest = std::max(highest, in_use(column.highest) + column.highest.free);
    if (shows_limit()) highest = std::max(highest, memory.peak.limit);
    top_bytes_ = 1.1 * static_cast<double>(highest);
  }

  [[nodiscard]] std::string svg(std::string_view marks) const {
    using Column = Report::Column;
    std::string text = R"(<svg viewBox="0 -30 1040 300" role="img" aria-label="Memory over time">)";
    text += grid();
    text += area("cache", 1, [](const Column& c) { return in_use(c.highest) + c.highest.free; });
    text += area("arrays", 0.45, [](const Column& c) { return in_use(c.highest); });
    text += area("arrays", 1, [](const Column& c) { return c.lowest; });
    text += area("mapped", 1, [](const Column& c) { return c.highest.mapped; });
    if (shows_limit()) {
      text += fmt::format(
          R"svg(<path d="M{}" fill="none" stroke="var(--limit)" stroke-width="1.5" stroke-dasharray="6 4"/>)svg",
          outline([](const Column& c) { return c.highest.limit; }));
    }
    text += marks;
    const double x = x_of(memory_.peak_seconds);
    const double y = y_of(in_use(memory_.peak));
    const bool is_late = x > left + width / 2;
    return text +
           fmt::format(
               R"svg(<circle cx="{:.1f}" cy="{:.1f}" r="4" fill="var(--ink)"/><text x="{:.1f}" y="{:.1f}" text-anchor="{}" style="fill:var(--ink);stroke:var(--card);stroke-width:4;paint-order:stroke">peak {}</text></svg>)svg",
               x, y, x + (is_late ? -8 : 8), y - 7, is_late ? "end" : "start",
               format_size(in_use(memory_.peak)));
  }

  /// In a lane for its kind, above the chart. What takes no time also gets a line down through it.
  [[nodiscard]] std::string mark(const Report::Events& events) const {
    const double x = x_of(events.first_seconds);
    const int y = -28 + 7 * static_cast<int>(events.kind);
    std::string text = fmt::format(
        R"svg(<rect x="{:.1f}" y="{}" width="{:.1f}" height="6" rx="2" fill="var(--{})"><title>{}: {}</title></rect>)svg",
        x - 3, y, x_of(events.last_seconds) - x + 6, colour_of(events.kind), name_of(events.kind),
        html::escaped(events.text));
    if (events.kind != Event::Refusal && events.kind != Event::Limit) return text;
    return text + fmt::format(R"svg(<path d="M{:.1f} {}V{}" stroke="var(--{})" opacity="0.5"/>)svg",
                              x, y, bottom, colour_of(events.kind));
  }

  /// One that is far above the peak would flatten the chart.
  [[nodiscard]] bool shows_limit() const { return memory_.peak.limit / 3 <= in_use(memory_.peak); }

 private:
  static constexpr double left = 86;
  static constexpr double width = 930;
  static constexpr double bottom = 246;
  static constexpr double height = 240;

  [[nodiscard]] double x_of(double seconds) const { return left + width * seconds / seconds_; }

  [[nodiscard]] double y_of(std::size_t bytes) const {
    // A limit that is off the chart goes along its top.
    return bottom - height * std::min(static_cast<double>(bytes) / top_bytes_, 1.0);
  }

  template <typename Level>
  [[nodiscard]] std::string outline(Level level) const {
    const std::vector<Report::Column>& columns = memory_.columns;
    std::string path = fmt::format("{} {:.1f}", left, y_of(level(columns.front())));
    for (std::size_t i = 1; i < columns.size(); ++i) {
      if (level(columns[i]) == level(columns[i - 1])) continue;
      path +=
          fmt::format("H{:.1f}V{:.1f}", left + width * i / columns.size(), y_of(level(columns[i])));
    }
    return path + fmt::format("H{}", left + width);
  }

  template <typename Level>
  [[nodiscard]] std::string area(std::string_view colour, double opacity, Level level) const {
    return fmt::format(R"svg(<path d="M{}V{}H{}Z" fill="var(--{})" opacity="{}"/>)svg",
                       outline(level), bottom, left, colour, opacity);
  }

  [[nodiscard]] std::string grid() const {
    std::string text;
    const std::size_t step = std::bit_ceil(static_cast<std::size_t>(top_bytes_ / 6) + 1);
    for (std::size_t bytes = 0; static_cast<double>(bytes) < top_bytes_ * 0.98; bytes += step) {
      text += fmt::format(
          R"svg(<path d="M{0} {1:.1f}h{2}" stroke="var(--rule)"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)svg",
          left, y_of(bytes), width, left - 8, y_of(bytes) + 4, format_size(bytes));
    }
    const double tick = tick_for(seconds_, 10);
    for (int i = 0; i * tick <= seconds_; ++i) {
      text += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)",
                          left + width * i * tick / seconds_, bottom + 18, time_text(i * tick));
    }
    return text;
  }

  const Report::Memory& memory_;
  double seconds_;
  double top_bytes_;
};

}  // namespace

std::string memory_chart(const Report::Memory& memory, double column_seconds,
                         std::span<const Report::Events> events) {
  const Chart chart(memory, column_seconds);
  std::string keys = key("arrays", "arrays (pale where they come and go)") +
                     key("mapped", "mapped files") + key("cache", "cache") +
                     key("limit", fmt::format("limit, {}{}", format_size(memory.peak.limit),
                                              chart.shows_limit() ? "" : " (above the chart)"));
  std::string marks;
  std::array<bool, event_colours.size()> has_key{};
  for (const Report::Events& each : events) {
    if (each.memory != memory.device) continue;
    marks += chart.mark(each);
    if (!std::exchange(has_key[static_cast<int>(each.kind)], true)) keys += event_key(each.kind);
  }
  return fmt::format(R"(<div class="key">{}</div>{})", keys, chart.svg(marks));
}

std::string event_key(Event event) { return key(colour_of(event), name_of(event)); }

}  // namespace ferrule::detail
