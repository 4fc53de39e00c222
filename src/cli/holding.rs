//! The flags that make the scheduler act on the objectives.

use clap::Args;
use clap::builder::BoolishValueParser;
use stepwatch::EngineConfig;

#[derive(Args)]
pub struct Holding {
    /// Plan steps so that the objectives hold, rather than only count them
    #[arg(long, env = "STEPWATCH_HOLD_SLOS", value_parser = BoolishValueParser::new())]
    hold_slos: bool,

    /// With --hold-slos, refuse a request that cannot meet its ttft, rather than serve it late
    #[arg(long, env = "STEPWATCH_SHED", value_parser = BoolishValueParser::new())]
    shed: bool,
}

impl Holding {
    pub fn apply(&self, config: &mut EngineConfig) {
        config.hold_slos = self.hold_slos;
        config.shed = self.shed;
    }
}
