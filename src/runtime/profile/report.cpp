#include "runtime/profile/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/counters.h"
#include "base/sizes.h"
#include "runtime/memory/holders.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_columns = 1024;
constexpr std::size_t most_rows = 8;
/// Listing the live buffers at every new peak would take quadratic time while memory grows.
constexpr double growth_between_lists = 1.001;

constexpr std::string_view style = R"(
:root{color-scheme:light dark;--page:#f6f7f9;--card:#fff;--ink:#1c2330;--faint:#5f6b7c;
--rule:#e3e7ed;--arrays:#2f6fde;--mapped:#22a58b;--cache:#d5dbe4;--limit:#d33d3d}
@media(prefers-color-scheme:dark){:root{--page:#12161c;--card:#1b212b;--ink:#e6eaf0;
--faint:#9aa6b6;--rule:#2c3542;--arrays:#5b93f5;--mapped:#35c2a5;--cache:#394454;--limit:#ff6b6b}}
body{margin:0 auto;padding:24px;max-width:1080px;background:var(--page);color:var(--ink);
font:14px/1.45 system-ui,sans-serif}
h1{font-size:22px;margin:0 0 16px}h2{font-size:16px;margin:0 0 8px}
h3{font-size:14px;margin:16px 0 4px}h1 span,small,th,.key{color:var(--faint);font-weight:400}
section,.tiles div{background:var(--card);border:1px solid var(--rule);border-radius:8px}
section{padding:16px 20px;margin:16px 0;overflow-x:auto}
.tiles{display:flex;flex-wrap:wrap;gap:12px}.tiles div{flex:1 1 150px;padding:10px 16px}
.tiles b{display:block;font-size:21px}
svg{width:100%;height:auto}svg text{fill:var(--faint);font-size:12px}
.key i{display:inline-block;width:10px;height:10px;border-radius:2px;margin:0 6px 0 0}
.key span{margin-right:18px}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 14px 4px 0;text-align:left;border-bottom:1px solid var(--rule);
overflow-wrap:anywhere}.n{text-align:right;white-space:nowrap}
.bar{width:110px;height:8px;border-radius:4px;background:var(--rule)}
.bar div{height:8px;border-radius:4px;background:var(--arrays)}
summary{cursor:pointer;color:var(--faint);padding-top:8px})";

/// Bytes that are not UTF-8 become replacement characters.
std::string escaped(std::string_view text) {
  using nlohmann::json;
  std::string result;
  for (const char c : json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
                          .get<std::string>()) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

std::size_t in_use(const MemoryReading& reading) { return reading.active + reading.mapped; }

void merge(Report::Column& column, const Report::Column& other) {
  if (in_use(other.highest) >= in_use(column.highest)) column.highest = other.highest;
  column.lowest = std::min(column.lowest, other.lowest);
}

std::string time_text(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.4g} s", seconds);
}

std::string bar(double share) {
  return fmt::format(R"(<div class="bar"><div style="width:{:.1f}%"></div></div>)",
                     100 * std::min(share, 1.0));
}

std::string tile(std::string_view name, std::string_view value, std::string_view note) {
  return fmt::format("<div><small>{}</small><b>{}</b><small>{}</small></div>", name, value, note);
}

/// The first rows show, and a click shows the others.
std::string table_of(std::string_view heads, const std::vector<std::string>& rows) {
  const auto some = [&](std::size_t first, std::size_t end) {
    return fmt::format("<table><tr>{}</tr>\n{}</table>", heads,
                       fmt::join(rows.begin() + first, rows.begin() + end, "\n"));
  };
  if (rows.size() <= most_rows) return some(0, rows.size());
  return fmt::format("{}<details><summary>{} more</summary>{}</details>", some(0, most_rows),
                     rows.size() - most_rows, some(most_rows, rows.size()));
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

  [[nodiscard]] std::string svg() const {
    using Column = Report::Column;
    std::string text = R"(<svg viewBox="0 0 1040 270" role="img" aria-label="Memory over time">)";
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
    const double x = left + width * memory_.peak_seconds / seconds_;
    const double y = y_of(in_use(memory_.peak));
    const bool is_late = x > left + width / 2;
    return text +
           fmt::format(
               R"svg(<circle cx="{:.1f}" cy="{:.1f}" r="4" fill="var(--ink)"/><text x="{:.1f}" y="{:.1f}" text-anchor="{}" style="fill:var(--ink);stroke:var(--card);stroke-width:4;paint-order:stroke">peak {}</text></svg>)svg",
               x, y, x + (is_late ? -8 : 8), y - 7, is_late ? "end" : "start",
               format_size(in_use(memory_.peak)));
  }

  /// One that is far above the peak would flatten the chart.
  [[nodiscard]] bool shows_limit() const { return memory_.peak.limit / 3 <= in_use(memory_.peak); }

 private:
  static constexpr double left = 86;
  static constexpr double width = 930;
  static constexpr double bottom = 246;
  static constexpr double height = 240;

  [[nodiscard]] double y_of(std::size_t bytes) const {
    // A limit that is off the chart goes off its top.
    return bottom - height * std::min(static_cast<double>(bytes) / top_bytes_, 1.1);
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

/// Buffers that are alike share a row.
std::string holders_table(const std::vector<BufferInfo>& holders) {
  struct Row {
    std::size_t bytes = 0;
    std::size_t count = 0;
  };
  std::map<std::string, Row> by_cells;
  std::size_t total = 0;
  for (const BufferInfo& buffer : holders) {
    Row& row =
        by_cells[fmt::format("<td>{}</td><td>{}</td><td>{} {}</td>", array_text(buffer),
                             escaped(buffer.op), escaped(buffer.file), escaped(buffer.where))];
    row.bytes += buffer.bytes;
    ++row.count;
    total += buffer.bytes;
  }
  std::vector<std::pair<std::string, Row>> sorted(by_cells.begin(), by_cells.end());
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const auto& a, const auto& b) { return a.second.bytes > b.second.bytes; });
  std::vector<std::string> rows;
  rows.reserve(sorted.size());
  for (const auto& [cells, row] : sorted) {
    rows.push_back(fmt::format(
        R"(<tr><td class="n">{}</td><td>{}</td><td class="n">{}</td>{}</tr>)",
        format_size(row.bytes),
        bar(static_cast<double>(row.bytes) / static_cast<double>(std::max<std::size_t>(total, 1))),
        row.count, cells));
  }
  return table_of(R"(<th class="n">Size</th><th>Share</th><th class="n">Buffers</th>)"
                  "<th>Array</th><th>Made by</th><th>File, source line</th>",
                  rows);
}

std::string memory_section(const Report::Memory& memory, double column_seconds) {
  const Chart chart(memory, column_seconds);
  const auto key = [](std::string_view colour, std::string_view name) {
    return fmt::format(R"html(<span><i style="background:var(--{})"></i>{}</span>)html", colour,
                       name);
  };
  return fmt::format(R"(<section><h2>Memory on {}</h2><div class="key">{}{}{}{}</div>{})"
                     "<h3>Alive at the peak, after {}</h3>{}</section>\n",
                     to_string(memory.device),
                     key("arrays", "arrays (pale where they come and go)"),
                     key("mapped", "mapped files"), key("cache", "cache"),
                     key("limit", fmt::format("limit, {}{}", format_size(memory.peak.limit),
                                              chart.shows_limit() ? "" : " (above the chart)")),
                     chart.svg(), time_text(memory.peak_seconds), holders_table(memory.holders));
}

std::string kernel_section(const std::vector<profile::Entry>& entries, double total_seconds) {
  std::vector<std::string> rows;
  rows.reserve(entries.size());
  for (const profile::Entry& entry : entries) {
    rows.push_back(fmt::format(
        R"(<tr><td class="n">{}</td><td>{}</td><td>{}</td><td>{}</td><td class="n">{}</td>)"
        R"(<td class="n">{}</td><td class="n">{}</td><td class="n">{}</td></tr>)",
        time_text(entry.seconds), bar(total_seconds > 0 ? entry.seconds / total_seconds : 0),
        escaped(entry.kernel), to_string(entry.device), entry.dispatches,
        rate_text(entry.bytes, entry.seconds), rate_text(entry.flops, entry.seconds),
        percent_text(entry.share_of_ceiling)));
  }
  return fmt::format(
      "<section><h2>Kernels</h2><small>The share of the ceiling is the least time that the "
      "device's bandwidth and arithmetic allow, over the time taken. Data that stays in a cache "
      "can pass 100%.</small>{}</section>\n",
      table_of(R"(<th class="n">Time</th><th>Share</th><th>Kernel</th><th>Device</th>)"
               R"(<th class="n">Calls</th><th class="n">GB/s</th><th class="n">GFLOP/s</th>)"
               R"(<th class="n">Of ceiling</th>)",
               rows));
}

}  // namespace

Report::Report(std::string title)
    : title_(std::move(title)),
      fetched_before_(bytes_fetched.value()),
      spilled_before_(bytes_spilled.value()) {}

Report::Memory& Report::memory_of(DeviceId device) {
  for (Memory& memory : memories_) {
    if (memory.device == device) return memory;
  }
  memories_.emplace_back().device = device;
  return memories_.back();
}

void Report::advance(double seconds) {
  for (; seconds >= column_seconds_ * most_columns; column_seconds_ *= 2) {
    for (Memory& memory : memories_) {
      std::vector<Column>& columns = memory.columns;
      if (columns.size() % 2 != 0) columns.push_back({memory.latest, in_use(memory.latest)});
      for (std::size_t i = 0; i < columns.size(); i += 2) {
        merge(columns[i], columns[i + 1]);
        columns[i / 2] = columns[i];
      }
      columns.resize(columns.size() / 2);
    }
  }
  const auto count = static_cast<std::size_t>(seconds / column_seconds_) + 1;
  for (Memory& memory : memories_)
    memory.columns.resize(count, {memory.latest, in_use(memory.latest)});
}

void Report::add_reading(DeviceId device, const MemoryReading& reading) {
  if (memories_.empty()) origin_ = host_seconds();  // A program's imports would fill the chart.
  Memory& memory = memory_of(device);
  if (memory.columns.empty()) memory.latest = reading;
  const double seconds = host_seconds() - origin_;
  advance(seconds);
  merge(memory.columns.back(), {reading, in_use(reading)});
  memory.latest = reading;
  if (in_use(reading) <= in_use(memory.peak)) return;
  memory.peak = reading;
  memory.peak_seconds = seconds;
}

void Report::before_freeing(DeviceId device, const Allocation* live) {
  Memory& memory = memory_of(device);
  const std::size_t bytes = in_use(memory.latest);
  if (static_cast<double>(bytes) <= static_cast<double>(memory.listed_bytes) * growth_between_lists)
    return;
  set_holders(device, list_buffers(live, SIZE_MAX));
}

std::vector<DeviceId> Report::memories_at_peak() const {
  std::vector<DeviceId> devices;
  for (const Memory& memory : memories_) {
    if (in_use(memory.latest) > memory.listed_bytes) devices.push_back(memory.device);
  }
  return devices;
}

void Report::set_holders(DeviceId device, std::vector<BufferInfo> buffers) {
  Memory& memory = memory_of(device);
  memory.listed_bytes = in_use(memory.latest);
  memory.holders = std::move(buffers);
}

std::string Report::page() {
  const double seconds = host_seconds() - origin_;
  advance(seconds);
  std::stable_sort(memories_.begin(), memories_.end(), [](const Memory& a, const Memory& b) {
    return in_use(a.peak) > in_use(b.peak);
  });
  std::string tiles;
  std::string sections;
  for (const Memory& memory : memories_) {
    if (in_use(memory.peak) == 0) continue;
    tiles += tile("Peak on " + to_string(memory.device), format_size(in_use(memory.peak)),
                  "under a limit of " + format_size(memory.peak.limit));
    sections += memory_section(memory, column_seconds_);
  }
  const std::vector<profile::Entry> entries = kernels_.entries();
  double kernel_seconds = 0;
  std::uint64_t dispatches = 0;
  for (const profile::Entry& entry : entries) {
    kernel_seconds += entry.seconds;
    dispatches += entry.dispatches;
  }
  tiles += tile("In kernels", time_text(kernel_seconds),
                fmt::format("of {}, in {} calls", time_text(seconds), dispatches));
  tiles += tile("Fetched", format_size(bytes_fetched.value() - fetched_before_),
                "from files, or to a GPU");
  tiles += tile("Spilled", format_size(bytes_spilled.value() - spilled_before_),
                "written out to make room");
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';style-src 'unsafe-inline'">
<title>{0} - ferrule</title><style>{1}</style></head>
<body><h1>{0} <span>ferrule capture</span></h1><div class="tiles">{2}</div>
{3}{4}</body></html>
)",
      escaped(title_), style, tiles, sections, kernel_section(entries, kernel_seconds));
}

}  // namespace ferrule::detail
