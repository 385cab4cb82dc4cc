//! How the job ended, for the script or the scheduler that decides what comes next. An exit code is not enough: srun
//! returns the highest of its tasks', which may be that of a task that it killed.

use std::path::PathBuf;

use anyhow::Result;

use crate::exit;
use crate::placement::Placement;

/// This machine cannot do its part, although another could.
#[derive(Debug, thiserror::Error)]
#[error("{node} shows {visible} of the {expected} GPUs that it was given; see nvidia-smi there")]
pub struct MissingGpus {
    pub node: String,
    pub visible: usize,
    pub expected: usize,
}

/// The file `LOCKSTEP_OUTCOME`. The leader writes it as the job goes on, so that it outlives one that is killed.
pub struct Outcome {
    file: Option<PathBuf>,
    /// What a supervisor that does not lead adds to the file's name, unless that file is in a pod of its own.
    number: Option<usize>,
    /// `None` until it has led or followed.
    leads: Option<bool>,
    advanced: bool,
    /// The node of each fault that had one.
    blamed: Vec<String>,
}

impl Outcome {
    pub fn new(placement: &Placement) -> Outcome {
        let file = std::env::var_os("LOCKSTEP_OUTCOME").map(PathBuf::from);
        let number = Some(placement.index).filter(|_| !placement.is_replaced() && placement.count > 1);
        Outcome { file, number, leads: None, advanced: false, blamed: Vec::new() }
    }

    pub fn set_leads(&mut self, leads: bool) {
        self.leads = Some(leads);
        if !leads {
            // They are what a leader that was cut off has made of that.
            self.blamed.clear();
        }
    }

    /// A new checkpoint has been made.
    pub fn advance(&mut self) {
        if !std::mem::replace(&mut self.advanced, true) {
            self.refresh();
        }
    }

    /// It is written with the next change, by when a leader knows whether it still is one.
    pub fn blame(&mut self, node: String) {
        self.blamed.push(node);
    }

    /// Writes that the job goes on, over whatever an earlier leader has said of its own end.
    pub fn refresh(&self) {
        self.write("");
    }

    /// Only the first call counts.
    pub fn record(&mut self, ended: &Result<u8>) {
        self.write(&match ended {
            Ok(code) => format!("exit={code}\n"),
            Err(error) => {
                let (code, lasting) = (exit::code(error), exit::is_lasting(error));
                let unfit = error.downcast_ref().map_or("", |unfit: &MissingGpus| &unfit.node);
                let cause = format!("{error:#}").replace('\n', " ");
                format!("exit={code}\nlasting={lasting}\nunfit={unfit}\ncause={cause}\n")
            }
        });
        self.file = None;
    }

    fn write(&self, ending: &str) {
        let text = format!("{ending}advanced={}\nblamed={}\n", self.advanced, self.blamed.join(" "));
        let Some(plain) = self.file.clone() else { return };
        let files = match (self.number, self.leads) {
            (None, _) | (_, Some(true)) => vec![plain],
            // Its end is the job's, unless the others go on without it.
            (Some(0), None) => vec![plain.with_added_extension("0"), plain],
            (Some(number), _) => vec![plain.with_added_extension(number.to_string())],
        };
        for file in files {
            if let Err(error) = std::fs::write(&file, &text) {
                tracing::warn!("cannot write {}: {error}", file.display());
            }
        }
    }
}
