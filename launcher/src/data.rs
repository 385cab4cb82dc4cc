//! `lockstep data`.

use anyhow::Result;
use lockstep_dataset::{Dataset, ImportOptions, SynthOptions, import, synth};
use lockstep_trainer::ConfigSource;

use crate::cli::{DataCommand, Import, Split};
use crate::console::{Console, print, print_as};

pub fn run(command: DataCommand, console: &Console) -> Result<()> {
    match command {
        DataCommand::Synth { out, episodes, seed, split: Split { holdout, stride } } => {
            let options = SynthOptions { episodes, seed, holdout, stride };
            print(console.over_episodes("writing", |progress| synth(&out, &options, progress))?.summary())
        }
        DataCommand::Import(Import { source, out, split, skip_bad, cameras, actions, encoder, config }) => {
            // Every config is FACT's, and all its sizes read the same dataset.
            config.map(|name| ConfigSource::read(&name, &[])?.resolve()).transpose()?;
            let cameras = cameras.map(|names| if names == ["none"] { Vec::new() } else { names });
            let Split { holdout, stride } = split;
            let options = ImportOptions { holdout, stride, skip_bad, cameras, actions, encoder };
            print(console.over_episodes("importing", |progress| import(&source, &out, &options, progress))?.summary())
        }
        DataCommand::Inspect { url, json } => print_as(json, &Dataset::open(&url)?.summary()),
        DataCommand::Verify { url } => {
            let dataset = Dataset::open(&url)?;
            console.over_episodes("verifying", |progress| dataset.verify(progress))?;
            let summary = dataset.summary();
            print(format!("{} is whole: {} episodes, {} row groups", summary.url, summary.episodes, summary.row_groups))
        }
    }
}
