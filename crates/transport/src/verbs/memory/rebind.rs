//! Sends the callers of a shared library's function to another function.
//!
//! Defining a symbol of the same name would not do: a library that is loaded with `dlopen` comes after the C library in
//! every search. So two things are rewritten. The defining library's symbol table serves all later look-ups: lazy
//! binding, libraries that are loaded later, and `dlsym`. The relocated words of each loaded object hold the results of
//! the earlier ones. No code is changed.

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use elf::abi::{
    DT_GNU_HASH, DT_HASH, DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB,
};
use elf::dynamic::DynamicTable;
use elf::endian::NativeEndian;
use elf::file::Class::ELF64;
use elf::hash::{GnuHashTable, SysVHashTable};
use elf::relocation::RelaIterator;
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;
use nix::libc::{self, Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use nix::sys::mman::{ProtFlags, mprotect};
use rmpi_control::system;

use super::mappings::{self, Mapping};

/// The function `name` at the address `from` is to give way to the one at `to`.
pub struct Rebinding {
    pub name: &'static CStr,
    pub from: usize,
    pub to: usize,
}

/// # Safety
/// Each new function must do the old one's work, with the same arguments, for as long as the process lives.
pub unsafe fn rebind(rebindings: &[Rebinding]) -> Result<(), String> {
    // SAFETY: the caller's.
    each_object(|object| unsafe { object.redefine(rebindings) })?;
    // A library that another thread is loading may have looked up the old address, and not stored it yet. This waits for
    // the loader's lock.
    address_of(libc::RTLD_DEFAULT, c"dlsym");
    // SAFETY: the caller's.
    each_object(|object| unsafe { object.relocate(rebindings) })
}

/// `library` is a handle from `dlopen`, or `RTLD_DEFAULT`.
pub fn address_of(library: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string, and each caller's handle is open.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    (!address.is_null()).then(|| address.expose_provenance())
}

/// The loader unloads nothing meanwhile.
fn each_object(visit: impl Fn(&Object) -> Result<(), String>) -> Result<(), String> {
    type Step<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> c_int;
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, step: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and passes on the step below.
        unsafe { (*step.cast::<Step>())(&*info) }
    }
    let mappings =
        mappings::all().map_err(|error| format!("cannot read /proc/self/maps: {error}"))?;
    let mappings: Vec<_> = mappings.collect();
    let mut outcome = Ok(());
    let mut step: Step = &mut |info| {
        let object = Object {
            base: info.dlpi_addr as usize,
            // SAFETY: an object has that many headers.
            headers: unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) },
            mappings: &mappings,
        };
        // SAFETY: its name is a C string.
        let name = unsafe { CStr::from_ptr(info.dlpi_name) }.to_string_lossy();
        let name = if name.is_empty() {
            "the program"
        } else {
            &name
        };
        outcome = visit(&object).map_err(|why| format!("{name} {why}"));
        outcome.is_err().into()
    };
    // SAFETY: the step outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut step).cast()) };
    outcome
}

/// The program, or a shared library.
struct Object<'a> {
    base: usize,
    headers: &'a [Elf64_Phdr],
    /// The process's, for their rights.
    mappings: &'a [Mapping],
}

impl Object<'_> {
    fn start_of(&self, header: &Elf64_Phdr) -> usize {
        self.base.wrapping_add(header.p_vaddr as usize)
    }

    /// The bytes from `address` to the end of its segment.
    fn bytes_at(&self, address: usize) -> Option<&[u8]> {
        let mut segments = self.headers.iter().filter(|it| it.p_type == libc::PT_LOAD);
        segments.find_map(|segment| {
            let offset = address.checked_sub(self.start_of(segment))?;
            let length = (segment.p_filesz as usize).checked_sub(offset)?;
            let start = ptr::with_exposed_provenance(address);
            // SAFETY: the segment is mapped, and only the loader's tables in it are read, which nobody else writes.
            (length > 0).then(|| unsafe { std::slice::from_raw_parts(start, length) })
        })
    }

    /// An entry of the dynamic section.
    fn entry(&self, tag: i64) -> Option<usize> {
        let mut headers = self.headers.iter();
        let header = headers.find(|it| it.p_type == libc::PT_DYNAMIC)?;
        let bytes = self.bytes_at(self.start_of(header))?;
        let mut entries = DynamicTable::new(NativeEndian, ELF64, bytes)
            .into_iter()
            .take_while(|entry| entry.d_tag != 0);
        Some(entries.find(|entry| entry.d_tag == tag)?.d_val() as usize)
    }

    /// The loader has added the base to the table's address, unless the dynamic section is read-only.
    fn table(&self, tag: i64) -> Option<&[u8]> {
        let address = self.entry(tag)?;
        self.bytes_at(address)
            .or_else(|| self.bytes_at(self.base.wrapping_add(address)))
    }

    fn symbols(&self) -> Option<(SymbolTable<'_, NativeEndian>, StringTable<'_>)> {
        let symbols = SymbolTable::new(NativeEndian, ELF64, self.table(DT_SYMTAB)?);
        Some((symbols, StringTable::new(self.table(DT_STRTAB)?)))
    }

    /// Where the symbol table holds the value of the old function, if this object defines it.
    fn definition(&self, rebinding: &Rebinding) -> Option<usize> {
        let (symbols, names) = self.symbols()?;
        let name = rebinding.name.to_bytes();
        let found = match self.table(DT_GNU_HASH) {
            Some(hashes) => GnuHashTable::new(NativeEndian, ELF64, hashes)
                .and_then(|hashes| hashes.find(name, &symbols, &names)),
            None => SysVHashTable::new(NativeEndian, ELF64, self.table(DT_HASH)?)
                .and_then(|hashes| hashes.find(name, &symbols, &names)),
        };
        let (index, symbol) = found.ok()??;
        let entry = self.table(DT_SYMTAB)?.as_ptr().addr() + index * size_of::<Elf64_Sym>();
        (self.base.wrapping_add(symbol.st_value as usize) == rebinding.from)
            .then_some(entry + offset_of!(Elf64_Sym, st_value))
    }

    /// # Safety
    /// As for [`rebind`].
    unsafe fn redefine(&self, rebindings: &[Rebinding]) -> Result<(), String> {
        for rebinding in rebindings {
            if let Some(value) = self.definition(rebinding) {
                // SAFETY: the loader adds the base again, and finds the new function.
                unsafe { self.overwrite(value, rebinding.to.wrapping_sub(self.base))? };
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`rebind`].
    unsafe fn relocate(&self, rebindings: &[Rebinding]) -> Result<(), String> {
        let Some((symbols, names)) = self.symbols() else {
            return Ok(());
        };
        let relocations = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)]
            .into_iter()
            .filter_map(|(table, size)| self.table(table)?.get(..self.entry(size)?))
            .flat_map(|bytes| RelaIterator::new(NativeEndian, ELF64, bytes));
        for relocation in relocations.filter(|it| it.r_sym != 0) {
            let name = symbols
                .get(relocation.r_sym as usize)
                .and_then(|symbol| names.get_raw(symbol.st_name as usize))
                .unwrap_or_default();
            let word = self.base.wrapping_add(relocation.r_offset as usize);
            for rebinding in rebindings.iter().filter(|it| it.name.to_bytes() == name) {
                // SAFETY: a relocation names a word of its object.
                let value = unsafe { ptr::with_exposed_provenance::<usize>(word).read_unaligned() };
                if value == rebinding.from {
                    // SAFETY: the word points to the old function.
                    unsafe { self.overwrite(word, rebinding.to)? };
                }
            }
        }
        Ok(())
    }

    /// Stores `value` at `address`, also if that is read-only.
    ///
    /// # Safety
    /// The word's readers must be able to use either value.
    unsafe fn overwrite(&self, address: usize, value: usize) -> Result<(), String> {
        let word = ptr::with_exposed_provenance_mut::<usize>(address);
        let page_bytes = system::page_bytes();
        let page = NonNull::new(word.map_addr(|it| it / page_bytes * page_bytes).cast());
        let mapping = self
            .mappings
            .iter()
            .find(|mapping| mapping.pages.contains(&address));
        let (Some(page), Some(mapping), true) = (page, mapping, word.is_aligned()) else {
            return Err("has a pointer that cannot be replaced in one step".into());
        };
        let protect = |rights| {
            // SAFETY: the page never has fewer rights than it had.
            unsafe { mprotect(page, page_bytes, rights) }
                .map_err(|errno| format!("cannot be made writable ({})", errno.desc()))
        };
        protect(mapping.rights | ProtFlags::PROT_WRITE)?;
        // SAFETY: the word is aligned and writable. Release pairs with the load by which a caller finds the new function.
        unsafe { AtomicUsize::from_ptr(word) }.store(value, Release);
        protect(mapping.rights)
    }
}
