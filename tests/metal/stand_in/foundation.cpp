#include "foundation.h"

#include <iconv.h>

namespace stand_in {
namespace {

struct Error : Body {
  static constexpr auto class_name = "NSError";
  Error(Integer number, std::string text) : code(number), description(std::move(text)) {}

  Integer code;
  std::string description;
};

struct Array : Body {
  static constexpr auto class_name = "NSArray";
  explicit Array(std::vector<Id> objects) : items(std::move(objects)) {}
  ~Array() override {
    for (Id item : items) release(item);
  }

  std::vector<Id> items;
};

struct ProcessInfo : Body {
  static constexpr auto class_name = "NSProcessInfo";
};

struct Version {
  Integer major;
  Integer minor;
  Integer patch;
};

bool is_utf8(std::string text) {
  iconv_t converter = iconv_open("UTF-8", "UTF-8");
  std::string copy(text.size(), '\0');
  char* from = text.data();
  char* to = copy.data();
  std::size_t unread = text.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  return unread == 0;
}

}  // namespace

Id new_string(const std::string& text) { return autorelease(make<String>(text)); }
Id new_error(Integer code, const std::string& description) {
  return autorelease(make<Error>(code, description));
}
Id new_array(std::vector<Id> items) { return autorelease(make<Array>(std::move(items))); }

Id fail(Id* error, Integer code, const std::string& description) {
  if (error != nullptr) *error = new_error(code, description);
  return nullptr;
}

void define_foundation() {
  Definition<String>(Life::Brief)
      .class_method("stringWithUTF8String:",
                    [](const char* text) { return is_utf8(text) ? new_string(text) : nullptr; })
      .method("UTF8String", [](String& self) { return self.text.c_str(); });
  Definition<Url>(Life::Brief).class_method("fileURLWithPath:", [](Id path) {
    return autorelease(make<Url>(as<String>(path).text));
  });
  Definition<Error>(Life::Brief)
      .getter<&Error::code>("code")
      .method("localizedDescription", [](Error& self) { return new_string(self.description); });
  Definition<Array>(Life::Brief)
      .method("count", [](Array& self) { return self.items.size(); })
      .method("objectAtIndex:", [](Array& self, UInteger index) {
        require(index < self.items.size(), "an index is past the end of its array");
        return self.items[index];
      });
  Definition<ProcessInfo>(Life::Brief)
      .class_method("processInfo", [] { return autorelease(make<ProcessInfo>()); })
      .method("operatingSystemVersion", [](ProcessInfo&) {
        return Version{pose().macos_major, pose().macos_minor, 0};
      });
}

}  // namespace stand_in
