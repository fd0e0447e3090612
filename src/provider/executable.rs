//! The executable that this process runs, for copying it to other machines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

use sha2::{Digest as _, Sha256};
use tokio::{sync::OnceCell, task::spawn_blocking};

use crate::protocol::secret::Digest;

/// This path leads to the running file even after an upgrade has put another in its place.
const PATH: &str = "/proc/self/exe";

static EXECUTABLE: OnceCell<OwnExecutable> = OnceCell::const_new();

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
        let read = async || spawn_blocking(Self::read).await?;
        EXECUTABLE.get_or_try_init(read).await
    }

    /// Returns the facts if a call of [`Self::get`] has read them.
    pub fn if_known() -> Option<&'static Self> {
        EXECUTABLE.get()
    }

    pub fn open() -> io::Result<File> {
        File::open(PATH)
    }

    /// Reads the file in pieces, since it is larger than all of an idle gateway's memory.
    fn read() -> io::Result<Self> {
        let file = Self::open()?;
        let length = file.metadata()?.len();
        let mut reader = BufReader::new(file);
        let mut hasher = Sha256::new();
        while let piece @ [_, ..] = reader.fill_buf()? {
            hasher.update(piece);
            let piece_length = piece.len();
            reader.consume(piece_length);
        }
        let sha256 = Digest::from(hasher).hex();
        Ok(Self { sha256, length })
    }
}
