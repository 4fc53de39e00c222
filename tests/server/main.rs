//! The binary and its routes, used as a client or an operator uses them.
#![cfg(feature = "cli")]

mod access;
mod agents;
mod answers;
mod client;
mod clients;
mod commands;
mod compare;
mod connections;
mod faults;
mod fleet;
mod folders;
mod holding;
mod hub;
mod load;
mod logs;
mod memory;
mod mock_hub;
mod monitor_routes;
mod process;
mod record;
mod refusals;
mod request_ids;
mod scripted;
mod shutdown;
mod speculation;
mod structured;
mod unread;
mod watch;
#[cfg(target_os = "linux")]
mod watch_command;
mod whatif;
