//! The monitor's arithmetic on made-up reports.

mod access_log;
mod aggregator;
mod attribution;
mod backlog;
mod causes;
mod events;
mod exposition;
mod hdr_log;
mod history;
mod incidents;
mod losses;
mod mechanisms;
mod memory;
mod overview;
mod record;
mod requests;
mod rig;
mod scene;
mod scrape;
mod slow_steps;
mod watched;
