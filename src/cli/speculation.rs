//! The flags that say where drafts come from.

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use stepwatch::backend::cpu::Speculate;
use stepwatch::text::Tokenizer;

use super::source::ModelFlags;
use crate::device::Devices;

#[derive(Args, Clone)]
#[command(next_help_heading = "Speculation")]
pub struct SpeculationFlags {
    /// auto, off, lookup or mtp: what drafts tokens on the CPU; auto uses what is there for as long as it pays
    #[arg(long, env = "STEPWATCH_SPECULATE", value_name = "DRAFTER", default_value = "auto")]
    speculate: Speculate,

    /// A smaller model with the same vocabulary, to draft with
    #[arg(long, env = "STEPWATCH_DRAFT_MODEL", value_name = "ID|DIR|FILE", value_parser = NonEmptyStringValueParser::new())]
    draft_model: Option<String>,
}

impl SpeculationFlags {
    /// The flag that asks for a drafter by name, if one does.
    pub fn named_drafter(&self) -> Option<String> {
        match self.speculate {
            _ if self.draft_model.is_some() => Some("--draft-model".to_owned()),
            Speculate::Auto | Speculate::Off => None,
            named => Some(format!("--speculate {named}")),
        }
    }

    /// Gives `devices` their drafters, and downloads the draft model if need be. `source` names the large model.
    pub fn apply(&self, devices: &mut Devices, source: &ModelFlags) -> Result<DraftVocabulary> {
        devices.cpu.speculate = self.speculate;
        self.named_drafter().map(|flag| devices.require_cpu(&flag)).transpose()?;
        let Some(name) = &self.draft_model else { return Ok(DraftVocabulary(None)) };
        let source = source.of_draft(name);
        let path = source.path(1).context("--draft-model")?;
        devices.cpu.draft_model = Some(source.model(&path).context("--draft-model")?);
        Ok(DraftVocabulary(source.stored_tokenizer(&path).context("--draft-model")?))
    }
}

/// The draft model's tokenizer, if there is one.
pub struct DraftVocabulary(Option<Tokenizer>);

impl DraftVocabulary {
    pub fn check(self, tokenizer: &Tokenizer) -> Result<()> {
        ensure!(
            self.0.is_none_or(|own| own.has_vocabulary_of(tokenizer)),
            "--draft-model has another vocabulary than the model, so its drafts would all be wrong; give one of the same family"
        );
        Ok(())
    }
}
