#pragma once

#include <string>
#include <vector>

namespace TorchOpPlugin {

/** The table through which one loaded ELF library calls exported functions, its own included. */
class ImportTable {
public:
    /** The table of the library that holds an address. */
    explicit ImportTable(const void* address);

    /** Send the library's calls of a function elsewhere. Other libraries are not affected. */
    bool redirect(const std::string& symbol, void* replacement) const;

private:
    struct Import {
        const char* symbol;
        void** slot;
    };
    std::vector<void**> findSlots(const std::string& symbol) const;

    std::vector<Import> imports;
    /** The pages that the loader has made read-only. */
    size_t lockedBegin = 0, lockedEnd = 0;
};

} // namespace TorchOpPlugin
