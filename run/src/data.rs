//! The datasets of a run: as the user names them, and as the run remembers them.

use lockstep_dataset::{Adaptation, Dataset, Mixture};
use lockstep_store::Store;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::require;

/// The datasets as the command line names them.
#[derive(Clone, Default)]
pub struct Data {
    /// Each `--data`.
    pub urls: Vec<String>,
    /// The mixing weights. By default each dataset counts by its number of samples.
    pub weights: Option<Vec<f64>>,
    /// Whether to leave the versions that the run began with for the newest.
    pub newest: bool,
    /// The version of each, if the job has opened them before.
    pub versions: Vec<u32>,
}

/// A dataset as a run records it.
#[derive(Clone, Serialize, Deserialize)]
pub struct DatasetIdentity {
    /// Where it was.
    pub url: String,
    /// The hash of its content.
    pub fingerprint: String,
    pub(crate) version: u32,
    /// Its share of the samples.
    pub share: f64,
    /// The samples in an epoch. Run format 1 does not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// The statistics and slots that the run has for it.
    #[serde(flatten)]
    pub adaptation: Adaptation,
}

impl Data {
    /// The flags of `lockstep train` that mean the same.
    pub fn flags(&self) -> Vec<String> {
        let mut flags: Vec<_> = self.urls.iter().map(|url| format!("--data={url}")).collect();
        flags.extend(self.weights.iter().flatten().map(|weight| format!("--weights={weight}")));
        if self.newest {
            flags.push("--newest-data".into());
        }
        flags
    }

    /// Opens the mixture. A dataset that has grown since the run took it as one of `earlier` is opened as it was then.
    pub fn open(&self, earlier: &[DatasetIdentity]) -> Result<Mixture> {
        let open = |(at, url): (usize, &String)| {
            if let Some(&version) = self.versions.get(at) {
                return Ok(Dataset::open_version(Store::open(url)?, version)?);
            }
            let dataset = Dataset::open(url)?;
            let then = earlier.iter().find(|then| then.url == dataset.url()).or(earlier.get(at));
            let Some(then) = then.filter(|_| !self.newest) else { return Ok(dataset) };
            let pinned = dataset.as_of(then.version, &then.fingerprint)?.unwrap_or(dataset.clone());
            if pinned.version() < dataset.version() {
                tracing::info!(
                    "{url} has grown, and the run stays with its version {}; --newest-data --accept-changes moves on",
                    pinned.version()
                );
            }
            Ok(pinned)
        };
        Ok(Mixture::new(self.urls.iter().enumerate().map(open).collect::<Result<_>>()?, self.weights.as_deref())?)
    }
}

impl DatasetIdentity {
    /// The record of each dataset of a mixture.
    pub fn all_of(mixture: &Mixture) -> Vec<DatasetIdentity> {
        let identity = |(dataset, &share): (&Dataset, _)| DatasetIdentity {
            url: dataset.url(),
            fingerprint: dataset.fingerprint().into(),
            version: dataset.version(),
            share,
            samples: Some(dataset.samples()),
            adaptation: dataset.adaptation().clone(),
        };
        mixture.datasets().iter().zip(mixture.shares()).map(identity).collect()
    }

    /// Opens the recorded datasets for a rank, whose supervisor has already reached them.
    pub fn open_all(identities: &[DatasetIdentity]) -> Result<Mixture> {
        let open = |identity @ DatasetIdentity { url, fingerprint, version, .. }: &DatasetIdentity| {
            let dataset = Dataset::open_version(Store::open(url)?.known_to_answer(), *version)?;
            require!(dataset.fingerprint() == fingerprint, "the dataset {url} was replaced as the job started");
            Ok(identity.normalising(dataset))
        };
        let shares: Vec<f64> = identities.iter().map(|identity| identity.share).collect();
        Ok(Mixture::new(identities.iter().map(open).collect::<Result<_>>()?, Some(&shares))?)
    }

    /// The dataset with the statistics and the places that the run has for it.
    pub fn normalising(&self, dataset: Dataset) -> Dataset {
        dataset.adapted(self.adaptation.clone())
    }

    /// The dataset as it was then: among `elsewhere` if it is there, or else where it was.
    pub fn find(&self, elsewhere: &[String]) -> Result<Dataset> {
        for url in elsewhere.iter().chain([&self.url]) {
            let dataset = Dataset::open(url).map_err(|error| match error.is_bad_input() && elsewhere.is_empty() {
                true => Error::BadInput(format!("{error}. If it has moved, give its place as --data")),
                false => error.into(),
            });
            if let Some(dataset) = dataset?.as_of(self.version, &self.fingerprint)? {
                return Ok(self.normalising(dataset));
            }
        }
        Err(Error::BadInput(format!("{} is no longer the dataset that the run had; give --data a copy", self.url)))
    }

    /// Their URLs and shares, for a message.
    pub fn listed(identities: &[DatasetIdentity]) -> String {
        let with_share = |identity: &DatasetIdentity| format!("{} ({:.1} %)", identity.url, 100.0 * identity.share);
        match identities {
            [only] => only.url.clone(),
            several => several.iter().map(with_share).collect::<Vec<_>>().join(", "),
        }
    }

    /// How `now` would give other samples than `earlier`.
    pub fn change(earlier: &[DatasetIdentity], now: &[DatasetIdentity]) -> Option<String> {
        let before = DatasetIdentity::listed(earlier);
        if earlier.len() != now.len() {
            return Some(format!("it was trained on {before}"));
        }
        if let Some((then, _)) = earlier.iter().zip(now).find(|(then, now)| then.fingerprint != now.fingerprint) {
            return Some(format!("the dataset is not the one that was at {}", then.url));
        }
        let differ = earlier.iter().zip(now).any(|(then, now)| (then.share - now.share).abs() > 1e-12);
        differ.then(|| format!("the weights were {before}"))
    }
}
