//! How the job ended, for the script or the scheduler that decides what comes next. An exit code is not enough: srun
//! returns the highest of its tasks', which may be that of a task that it killed.

use std::path::PathBuf;

use anyhow::Result;

use crate::exit;
use crate::placement::Placement;

pub struct Outcome {
    file: Option<PathBuf>,
    /// Whether a new checkpoint was made.
    pub advanced: bool,
    /// The node of each fault that had one.
    pub blamed: Vec<String>,
}

impl Outcome {
    pub fn new(placement: &Placement) -> Outcome {
        let has_own_file = placement.index == 0 || placement.is_replaced();
        let file = std::env::var_os("LOCKSTEP_OUTCOME").filter(|_| has_own_file).map(PathBuf::from);
        Outcome { file, advanced: false, blamed: Vec::new() }
    }

    /// Only the first call counts.
    pub fn record(&mut self, ended: &Result<u8>) {
        let Some(file) = self.file.take() else { return };
        let (code, lasting, cause) = match ended {
            Ok(code) => (*code, false, String::new()),
            Err(error) => (exit::code(error), exit::is_lasting(error), format!("{error:#}").replace('\n', " ")),
        };
        let (advanced, blamed) = (self.advanced, self.blamed.join(" "));
        let text = format!("exit={code}\nlasting={lasting}\nadvanced={advanced}\nblamed={blamed}\ncause={cause}\n");
        if let Err(error) = std::fs::write(&file, text) {
            tracing::warn!("cannot write {}: {error}", file.display());
        }
    }
}
