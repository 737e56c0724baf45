#include "ImportTable.h"
#include <link.h>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

namespace TorchOpPlugin {

static size_t pageOf(size_t address) {
    return address - address % sysconf(_SC_PAGESIZE);
}

static dl_phdr_info findLibrary(const void* address) {
    struct Search {
        size_t address;
        dl_phdr_info found;
    } search{reinterpret_cast<size_t>(address), {}};
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* data) {
            auto& wanted = *static_cast<Search*>(data);
            for (int i = 0; i < library->dlpi_phnum; i++) {
                const ElfW(Phdr) & segment = library->dlpi_phdr[i];
                if (segment.p_type == PT_LOAD &&
                    wanted.address - library->dlpi_addr - segment.p_vaddr < segment.p_memsz)
                    wanted.found = *library;
            }
            return 0;
        },
        &search);
    return search.found;
}

ImportTable::ImportTable(const void* address) {
    const dl_phdr_info library = findLibrary(address);
    const size_t base = library.dlpi_addr;
    std::map<int64_t, size_t> dynamic;
    for (int i = 0; i < library.dlpi_phnum; i++) {
        const ElfW(Phdr) & segment = library.dlpi_phdr[i];
        size_t start = base + segment.p_vaddr;
        if (segment.p_type == PT_DYNAMIC)
            for (auto* entry = reinterpret_cast<ElfW(Dyn)*>(start); entry->d_tag != DT_NULL;
                 entry++)
                dynamic[entry->d_tag] = entry->d_un.d_val;
        if (segment.p_type == PT_GNU_RELRO) {
            lockedBegin = pageOf(start);
            lockedEnd = pageOf(start + segment.p_memsz);
        }
    }

    // Some loaders make these entries absolute, and some leave them relative to the library.
    auto locate = [&](int64_t tag) { return dynamic[tag] + (dynamic[tag] < base ? base : 0); };
    auto* symbols = reinterpret_cast<const ElfW(Sym)*>(locate(DT_SYMTAB));
    auto* names = reinterpret_cast<const char*>(locate(DT_STRTAB));
    for (auto [table, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
        auto* entries = reinterpret_cast<const ElfW(Rela)*>(locate(table));
        for (size_t i = 0; i < dynamic[bytes] / sizeof(*entries); i++)
            if (size_t symbol = ELF64_R_SYM(entries[i].r_info))
                imports.push_back({names + symbols[symbol].st_name,
                                   reinterpret_cast<void**>(base + entries[i].r_offset)});
    }
}

std::vector<void**> ImportTable::findSlots(const std::string& symbol) const {
    std::vector<void**> slots;
    for (const Import& import : imports)
        if (symbol == import.symbol)
            slots.push_back(import.slot);
    return slots;
}

bool ImportTable::redirect(const std::string& symbol, void* replacement) const {
    std::vector<void**> slots = findSlots(symbol);
    for (void** slot : slots) {
        size_t page = pageOf(reinterpret_cast<size_t>(slot));
        bool locked = page >= lockedBegin && page < lockedEnd;
        if (locked && mprotect(reinterpret_cast<void*>(page), 1, PROT_READ | PROT_WRITE) != 0)
            return false;
        *slot = replacement;
        if (locked)
            mprotect(reinterpret_cast<void*>(page), 1, PROT_READ);
    }
    return !slots.empty();
}

} // namespace TorchOpPlugin
