//! Tests of the load tester, `usher load`.

mod accuracy;
mod backends;
mod options;
mod patterns;
mod reports;
mod runs;

/// Returns the bytes of a file under `tests/`.
fn read_fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}
