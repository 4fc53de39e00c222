//! The flags that a command was given, on the command line or in the environment.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

/// Each as `--name=value`. A flag whose help hides its variable's value is a secret, and is hidden here too.
pub fn given_flags(command: &Command, matches: &ArgMatches) -> Vec<String> {
    let is_given = |flag: &&Arg| {
        matches!(
            matches.value_source(flag.get_id().as_str()),
            Some(ValueSource::CommandLine | ValueSource::EnvVariable)
        )
    };
    let mut given = Vec::new();
    for flag in command.get_arguments().filter(is_given) {
        let Some(name) = flag.get_long() else { continue };
        for value in matches.get_raw(flag.get_id().as_str()).into_iter().flatten() {
            let shown = if flag.is_hide_env_values_set() { "(hidden)".into() } else { value.to_string_lossy() };
            given.push(format!("--{name}={shown}"));
        }
    }
    given
}
