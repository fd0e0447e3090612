//! Writes the result files of `usher load` and `usher plan`.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufWriter, Write},
    path::Path,
};

use anyhow::Context;

/// Fails if `path` cannot be written. A missing file is created, and an existing file keeps its
/// content, so that an earlier result stays until there is a new one.
pub fn check_writable(path: &Path) -> anyhow::Result<()> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(path)
        .with_context(|| cannot_write(path))?;
    Ok(())
}

/// Replaces the file at `path` with what `write` produces, and tells the user. Does nothing if
/// `path` is `None`.
pub fn save(
    path: Option<&Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> anyhow::Result<()> {
    let Some(path) = path else { return Ok(()) };
    let write_file = || {
        let mut file = BufWriter::new(File::create(path)?);
        write(&mut file)?;
        file.flush()
    };
    write_file().with_context(|| cannot_write(path))?;
    print_line!("Wrote {}", path.display());
    Ok(())
}

/// Returns the context for an error in writing to `path`.
pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
