//! The `stepwatch` binary. It uses only the library's public interface.
//!
//! [`cli`] parses flags and prints. The work of `why`, `report`, `whatif` and `compare` is in [`analysis`], that of
//! `bench` in `bench`, and the choice of a device in `device`.

mod analysis;
#[cfg(feature = "cli")]
mod bench;
mod cli;
#[cfg(feature = "cli")]
mod device;

fn main() {
    // Returning would wait for a download, a load or a hung rank that nothing needs any more.
    std::process::exit(cli::run());
}
