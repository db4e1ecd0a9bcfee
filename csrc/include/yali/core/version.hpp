#pragma once

namespace yali {

inline constexpr const char* kVersion = "0.1.0";

}  // namespace yali
