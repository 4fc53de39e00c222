//! The command line.

#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
mod check;
mod child;
mod compare;
#[cfg(feature = "cli")]
mod device;
#[cfg(feature = "cli")]
mod generate;
mod history;
mod listen;
mod logging;
mod monitoring;
#[cfg(feature = "cli")]
mod options;
mod report;
#[cfg(feature = "cli")]
mod serve;
#[cfg(feature = "cli")]
mod source;
#[cfg(feature = "cli")]
mod speculation;
mod watch;
mod whatif;
mod why;

use std::io::{self, Write};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use stepwatch::backend::BackendError;
use stepwatch::{ConfigError, EngineError, SubmitError};

use self::monitoring::given_flags;

/// A tensor-parallel LLM decode engine that says where every step's time went.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Logging,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the OpenAI API, Prometheus metrics and the live page
    #[cfg(feature = "cli")]
    Serve(Box<serve::Serve>),
    /// Take another engine's reports, and serve its metrics, its live page and its record
    Watch(watch::Watch),
    /// Answer one prompt, then show where the time went
    #[cfg(feature = "cli")]
    Generate(generate::Generate),
    /// Measure prefill and decode speed at some batch sizes, or replay a trace
    #[cfg(feature = "cli")]
    Bench(Box<bench::Bench>),
    /// Say what changed between two benchmarks or records, and whether that is beyond the noise
    Compare(compare::Compare),
    /// Say why a request was slow, or what went wrong lately
    Why(why::Why),
    /// Write the incidents of a period as one HTML file, which needs no server
    Report(report::Report),
    /// Say what other settings would have done to the traffic in a record
    #[command(name = "whatif")]
    WhatIf(whatif::WhatIf),
    /// Test the device, and print what a bug report needs
    #[cfg(feature = "cli")]
    Check(check::Check),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the command and gives the exit code.
pub fn run() -> i32 {
    let mut definition = Cli::command();
    let matches = definition.get_matches_mut();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (name, matches) = matches.subcommand().expect("a command is required");
    let definition = definition.find_subcommand(name).expect("it was parsed");
    if !matches!(name, "serve" | "watch") {
        exit_on_signals_as_pid_1();
    }
    // A benchmark stops in some steps to measure the memory, and the log would give those a wrong cause.
    let log = cli.logging.install(name != "bench").expect("a thread can be started");
    let mut code = 0;
    let result = match cli.command {
        #[cfg(feature = "cli")]
        Command::Serve(serve) => serve.run(log, given_flags(definition, matches)),
        Command::Watch(watch) => watch.run(log, given_flags(definition, matches)).map(|of_command| code = of_command),
        #[cfg(feature = "cli")]
        Command::Generate(generate) => generate.run(),
        #[cfg(feature = "cli")]
        Command::Bench(bench) => bench.run(),
        Command::Compare(compare) => compare.run(),
        Command::Why(why) => why.run(matches),
        Command::Report(report) => report.run(matches),
        Command::WhatIf(whatif) => whatif.run(),
        #[cfg(feature = "cli")]
        Command::Check(check) => check.run(),
        Command::Completions { shell } => print_completions(shell),
    };
    if let Some(error) = result.err().filter(|error| !is_broken_pipe(error)) {
        log.report_error(&describe(&error, definition));
        code = 1;
    }
    log.finish();
    code
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "stepwatch", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// The error in one line, with the flags of `command` that set the fields at fault. A flag's id is its field's name.
fn describe(error: &anyhow::Error, command: &clap::Command) -> String {
    let flag = |field: &&str| command.get_arguments().find(|flag| flag.get_id() == field)?.get_long();
    let flags: Vec<&str> = fields_at_fault(error).iter().filter_map(flag).collect();
    if flags.is_empty() { format!("{error:#}") } else { format!("{error:#} (see --{})", flags.join(", --")) }
}

fn fields_at_fault(error: &anyhow::Error) -> &[&'static str] {
    if let Some(EngineError::Config(cause)) = error.downcast_ref() {
        return &cause.fields;
    }
    if let Some(BackendError::Config(cause)) = error.downcast_ref() {
        return &cause.fields;
    }
    if let Some(SubmitError::Invalid { field, .. }) = error.downcast_ref() {
        return std::slice::from_ref(field);
    }
    let in_io_error = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
    error.downcast_ref::<ConfigError>().or_else(in_io_error).map_or(&[], |cause| &cause.fields)
}

/// A reader such as `head` has closed the pipe, which is no failure of the command.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Makes SIGTERM and SIGINT end a command that has nothing to finish. They do so by default, but the kernel drops them
/// for PID 1, as in a container, unless it has a handler.
fn exit_on_signals_as_pid_1() {
    extern "C" fn exit(signal: libc::c_int) {
        // SAFETY: `_exit` may be called in a signal handler.
        unsafe { libc::_exit(128 + signal) }
    }
    if std::process::id() == 1 {
        for signal in [libc::SIGTERM, libc::SIGINT] {
            // SAFETY: the handler has the right signature, and does only what a handler may.
            unsafe { libc::signal(signal, exit as extern "C" fn(libc::c_int) as libc::sighandler_t) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_has_help_an_environment_variable_and_a_place_in_the_docs() {
        let cli = Cli::command();
        cli.clone().debug_assert();
        let docs = include_str!("../../docs/cli.md");
        for flag in cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments) {
            assert!(flag.get_help().is_some(), "{flag:?}");
            let Some(name) = flag.get_long() else { continue };
            let variable = format!("STEPWATCH_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env(), Some(variable.as_ref()));
            assert!(docs.contains(&format!("`--{name}")), "docs/cli.md lacks --{name}");
            assert!(flag.is_hide_env_values_set() || !name.ends_with("key"), "--{name} would reach the record");
        }
    }

    #[test]
    #[cfg(feature = "cli")]
    fn each_field_that_errors_name_is_the_id_of_a_flag() {
        let cli = Cli::command();
        let serve = cli.find_subcommand("serve").unwrap();
        let fields = "access_log client_timeout draft_model faults hdr_log hold_slos host kv_tokens max_batch max_connections \
                      max_context memory_fraction record record_limit shed slos speculate step_timeout step_tokens";
        for field in fields.split(' ') {
            assert!(serve.get_arguments().any(|flag| flag.get_id() == field), "{field}");
        }
    }

    #[test]
    #[cfg(feature = "cli")]
    fn the_kubernetes_manifest_passes_arguments_that_parse() {
        let manifest = include_str!("../../deploy/kubernetes.yaml");
        let flags =
            manifest.lines().filter_map(|line| line.trim().strip_prefix("- ").filter(|item| item.starts_with("--")));
        Cli::try_parse_from(["stepwatch", "serve"].into_iter().chain(flags)).unwrap();
    }
}
