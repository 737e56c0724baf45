#include "internal/Host.h"
#include <iostream>

namespace TorchOpPlugin {

void Binding::warn(const std::string& message) {
    std::cerr << "Warning: " << message << '\n';
}

std::shared_ptr<Host>& Host::instance() {
    static std::shared_ptr<Host> host;
    return host;
}

} // namespace TorchOpPlugin
