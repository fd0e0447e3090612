//! The executable that this process runs, for copying it to other machines.

use std::{fs::File, io};

use sha2::{Digest as _, Sha256};
use tokio::{sync::OnceCell, task::spawn_blocking};

use crate::protocol::secret::Digest;

/// This path leads to the running file even after an upgrade has put another in its place.
const PATH: &str = "/proc/self/exe";

/// The facts by which a copy of the executable is checked.
pub struct OwnExecutable {
    /// The file's SHA-256, in hex.
    pub sha256: String,
    /// The file's length, in bytes.
    pub length: u64,
}

impl OwnExecutable {
    /// Returns the facts, which the first call reads the whole file for.
    pub async fn get() -> io::Result<&'static Self> {
        static EXECUTABLE: OnceCell<OwnExecutable> = OnceCell::const_new();
        let read = async || spawn_blocking(Self::read).await?;
        EXECUTABLE.get_or_try_init(read).await
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(PATH)
    }

    fn read() -> io::Result<Self> {
        let bytes = std::fs::read(PATH)?;
        Ok(Self {
            sha256: Digest::from(Sha256::new_with_prefix(&bytes)).hex(),
            length: bytes.len() as u64,
        })
    }
}
