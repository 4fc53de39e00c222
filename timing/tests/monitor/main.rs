//! The monitor's arithmetic on made-up reports.

mod attribution;
mod exposition;
mod flight;
mod hdr_log;
mod losses;
mod memory;
mod requests;
mod rig;
mod scrape;
