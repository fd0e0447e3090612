//! Checks that the gateway's own executable, which rented workers download, would start on their
//! image. Otherwise the mistake would show only on a machine that is already paid for.

use std::{
    io::{Read, Seek},
    sync::LazyLock,
};

use elf::{ElfStream, abi, endian::AnyEndian};

use crate::{
    config::{Architecture, MajorMinor, RentalSettings},
    provider::OwnExecutable,
};

/// The running executable's needs, or `None` if it is not a Linux program.
static OWN_NEEDS: LazyLock<Option<ExecutableNeeds>> =
    LazyLock::new(|| ExecutableNeeds::read(OwnExecutable::open().ok()?));

/// What an executable needs of the system that runs it.
#[derive(Debug)]
struct ExecutableNeeds {
    /// The processor, or `None` if it is one that no cloud offers.
    arch: Option<Architecture>,
    /// The oldest glibc that runs it, or `None` if it is linked statically.
    glibc: Option<MajorMinor>,
}

/// Fails, with the fix, if the running executable would not start on a rented machine.
pub(super) fn check(rental: &RentalSettings) -> Result<(), String> {
    match &*OWN_NEEDS {
        Some(needs) => needs.check(rental),
        None => Err(
            "rented workers run the gateway's executable, which is not a Linux program; \
                     run the gateway on Linux"
                .into(),
        ),
    }
}

impl ExecutableNeeds {
    fn read(file: impl Read + Seek) -> Option<Self> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let arch = match elf.ehdr.e_machine {
            abi::EM_X86_64 => Some(Architecture::X86_64),
            abi::EM_AARCH64 => Some(Architecture::Aarch64),
            _ => None,
        };
        let symbols = elf.dynamic_symbol_table().ok()?;
        let symbol_count = symbols.map_or(0, |(symbols, _)| symbols.len());
        let glibc = elf.symbol_version_table().ok()?.and_then(|versions| {
            (0..symbol_count)
                .filter_map(|symbol| versions.get_requirement(symbol).ok()?)
                // The loader only warns of a weak version that is missing.
                .filter(|version| version.flags & abi::VER_FLG_WEAK == 0)
                .filter_map(|version| version.name.strip_prefix("GLIBC_")?.parse().ok())
                .max()
        });
        Some(Self { arch, glibc })
    }

    fn check(&self, rental: &RentalSettings) -> Result<(), String> {
        if self.arch != Some(rental.arch) {
            let own = self.arch.map_or("another processor", Architecture::name);
            return Err(format!(
                "rented workers run the gateway's executable, which is for {own} and not {0}; \
                 run the gateway on {0}, or change the group's arch",
                rental.arch.name()
            ));
        }
        match self.glibc {
            Some(needed) if needed > rental.glibc => Err(format!(
                "rented workers run the gateway's executable, which needs glibc {needed}, but \
                 their image is taken to have {}; run the gateway from the portable wheel \
                 (docs/install.md), or set the group's glibc to the image's version",
                rental.glibc
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_glibc_or_another_processor_is_refused_with_the_fix() {
        let check = |arch, glibc| ExecutableNeeds { arch, glibc }.check(&RentalSettings::default());
        let x86 = Some(Architecture::X86_64);
        assert_eq!(check(x86, None), Ok(()));
        assert_eq!(check(x86, Some(MajorMinor(2, 4))), Ok(()));
        assert_eq!(check(x86, Some(MajorMinor(2, 35))), Ok(()));
        let why = check(x86, Some(MajorMinor(2, 39))).unwrap_err();
        assert!(why.contains("needs glibc 2.39") && why.contains("portable wheel"));
        let why = check(Some(Architecture::Aarch64), None).unwrap_err();
        assert!(why.contains("for aarch64 and not x86_64"));
    }

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn the_running_executable_is_read() {
        let needs = OWN_NEEDS.as_ref().unwrap();
        assert_eq!(needs.arch.unwrap().name(), std::env::consts::ARCH);
        // Rust's standard library needs this version.
        assert!(needs.glibc >= Some(MajorMinor(2, 17)));
        assert!(ExecutableNeeds::read(std::io::Cursor::new("#!/bin/sh")).is_none());
    }
}
