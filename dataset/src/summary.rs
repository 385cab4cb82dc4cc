//! What `data inspect` shows.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::manifest::Shard;
use crate::{ActionKind, Dataset, Encoder, Quantiles, RATE_HZ, Skipped, Touch};

/// The text form lists this many tasks, skipped episodes and warnings. JSON has them all.
const LISTED: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub url: String,
    pub fingerprint: String,
    pub robot: String,
    /// Held-out episodes included.
    pub episodes: usize,
    pub held_out_episodes: usize,
    pub held_out_ids: Vec<u64>,
    /// At 20 Hz, held-out episodes included.
    pub frames: u64,
    /// Training samples in an epoch.
    pub samples: u64,
    pub row_groups: usize,
    pub bytes: u64,
    pub state_width: usize,
    pub action_width: usize,
    pub actions: ActionKind,
    pub touch: Option<Touch>,
    pub cameras: Vec<String>,
    pub encoder: Encoder,
    pub tasks: Vec<String>,
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
}

impl Dataset {
    pub fn summary(&self) -> Summary {
        let (manifest, robot, statistics) = (self.manifest(), self.robot(), self.statistics());
        let shards = &manifest.shards;
        let mut warnings = manifest.warnings.clone();
        warnings.extend(constant("state", &statistics.state, |column| robot.state_names[column].clone()));
        warnings.extend(constant("action", &statistics.action, |column| robot.action_names[column].clone()));
        warnings
            .extend(statistics.touch.iter().flat_map(|touch| constant("touch", touch, |column| column.to_string())));
        Summary {
            url: self.url(),
            fingerprint: self.fingerprint().into(),
            robot: robot.name.clone(),
            episodes: shards.len(),
            held_out_episodes: self.held_out().len(),
            held_out_ids: self.held_out(),
            frames: shards.iter().map(|shard| shard.frames as u64).sum(),
            samples: self.samples(),
            row_groups: shards.iter().map(|shard| shard.groups.len()).sum(),
            bytes: shards.iter().flat_map(Shard::files).map(|file| file.size).sum(),
            state_width: robot.state_names.len(),
            action_width: robot.action_names.len(),
            actions: robot.actions,
            touch: robot.touch,
            cameras: robot.cameras.iter().map(|camera| camera.name.clone()).collect(),
            encoder: self.encoder().clone(),
            tasks: shards.iter().map(|shard| &shard.task).collect::<BTreeSet<_>>().into_iter().cloned().collect(),
            skipped: manifest.skipped.clone(),
            warnings,
        }
    }
}

fn constant(what: &str, quantiles: &Quantiles, name: impl Fn(usize) -> String) -> Option<String> {
    let names: Vec<String> = quantiles.constant_columns().map(name).collect();
    (!names.is_empty()).then(|| format!("constant {what} columns, which the model sees as 0: {}", names.join(", ")))
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let minutes = self.frames as f64 / f64::from(RATE_HZ) / 60.0;
        let learnt = match self.actions {
            ActionKind::Absolute | ActionKind::Velocity => "as recorded",
            ActionKind::Delta => "as deltas from the state",
            ActionKind::Eef62 => "as EEF62 pose deltas",
        };
        let touch = self.touch.map(|Touch { fingers, channels }| format!("{fingers} fingers × {channels} channels"));
        let [channels, height, width] = self.encoder.latent;
        let mut lines = vec![
            ("dataset", self.url.clone()),
            ("fingerprint", self.fingerprint.clone()),
            ("robot", self.robot.clone()),
            ("episodes", format!("{}, of which {} held out", self.episodes, self.held_out_episodes)),
            ("frames", format!("{} ({minutes:.1} min at {RATE_HZ} Hz)", self.frames)),
            ("samples", format!("{} for training", self.samples)),
            ("size", format!("{:.1} MB in {} row groups", self.bytes as f64 / 1e6, self.row_groups)),
            ("state", format!("{} columns", self.state_width)),
            ("actions", format!("{} columns, learnt {learnt}", self.action_width)),
            ("touch", touch.unwrap_or("none".into())),
            ("cameras", if self.cameras.is_empty() { "none".into() } else { self.cameras.join(", ") }),
            ("encoder", format!("{}, {channels}×{height}×{width}", self.encoder.name)),
        ];
        let skipped = self.skipped.iter().map(|skip| format!("episode {}: {}", skip.episode, skip.reason)).collect();
        for (label, items) in [("task", &self.tasks), ("skipped", &skipped), ("warning", &self.warnings)] {
            lines.extend(items.iter().take(LISTED).map(|item| (label, item.clone())));
            if items.len() > LISTED {
                lines.push((label, format!("and {} more, which `data inspect --json` lists", items.len() - LISTED)));
            }
        }
        f.write_str(&lines.iter().map(|(label, text)| format!("{label:<12} {text}")).collect::<Vec<_>>().join("\n"))
    }
}
