//! `stepwatch check`: the start-up self-test alone, with what a bug report needs.

use std::io::{self, Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::json;
use stepwatch::Model;
use stepwatch::backend::check::Report;

use super::device::Hardware;
use crate::device::Reports;

#[derive(Args)]
pub struct Check {
    /// A model's folder, whose config.json gives the head sizes to test [default: Qwen3.5's]
    #[arg(long, env = "STEPWATCH_SHAPE", value_name = "DIR")]
    shape: Option<PathBuf>,

    /// Print a JSON object with a report for each device that was tried
    #[arg(long, env = "STEPWATCH_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    hardware: Hardware,
}

impl Check {
    /// Fails if a device that was asked for, or a GPU that is there, cannot be used.
    pub fn run(self) -> Result<()> {
        let model = self.shape.as_ref().map(Model::random).transpose()?;
        let reports = self.hardware.devices()?.check(model.as_ref());
        let Reports { cuda, cpu } = &reports;
        let version = env!("CARGO_PKG_VERSION");
        let mut out = stdout().lock();
        if self.json {
            writeln!(out, "{:#}", json!({"version": version, "cuda": cuda, "cpu": cpu}))?;
        } else {
            writeln!(out, "stepwatch {version} on {} {}", std::env::consts::ARCH, std::env::consts::OS)?;
            cuda.iter().try_for_each(|report| print(&mut out, "CUDA", report))?;
            cpu.iter().try_for_each(|report| print(&mut out, "CPU", report))?;
        }
        match reports.failure() {
            Some(failure) => bail!(failure),
            None => Ok(()),
        }
    }
}

fn print(out: &mut impl Write, title: &str, report: &Report) -> io::Result<()> {
    writeln!(out, "\n{title}")?;
    let mut line = |label: &str, text: &str| writeln!(out, "  {label:<9}{text}");
    report.devices.iter().try_for_each(|device| line("device", device))?;
    report.libraries.iter().try_for_each(|library| line("library", library))?;
    report.missing.iter().try_for_each(|missing| line("missing", missing))?;
    report.passed.iter().try_for_each(|passed| line("passed", &format!("{}: {}", passed.operation, passed.result)))?;
    if let Some(rate) = report.bandwidth_bytes_per_second {
        line("memory", &format!("{:.1} GB/s", rate / 1e9))?;
    }
    match &report.failure {
        Some(failure) if report.missing.contains(failure) => line("result", "unusable"),
        Some(failure) => line("result", &format!("unusable: {failure}")),
        None => {
            line("result", &format!("usable; the self-test took {:.2} s", report.self_test_seconds.unwrap_or_default()))
        }
    }
}
