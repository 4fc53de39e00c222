//! What made a request slow, or what went wrong in a period, from any number of records and running servers.

mod digest_report;
mod prometheus;
mod remote;
mod report;
mod source;
pub mod time;

pub use self::digest_report::DigestReport;
pub use self::report::RequestReport;
pub use self::source::Source;
