//! How often the ranks may be restarted.

use lockstep_trainer::job::Fault;

pub struct RestartBudget {
    allowed: usize,
    /// Since the newest checkpoint or snapshot.
    faults: Vec<String>,
}

impl RestartBudget {
    pub fn new(allowed: usize) -> RestartBudget {
        RestartBudget { allowed, faults: Vec::new() }
    }

    pub fn refill(&mut self) {
        self.faults.clear();
    }

    /// Returns the restart's number, or the fault that ends the job.
    pub fn spend(&mut self, fault: &Fault) -> Result<usize, Fault> {
        self.faults.push(fault.message.clone());
        if fault.lasting || self.allowed == 0 {
            return Err(fault.clone());
        }
        if self.faults.len() <= self.allowed {
            return Ok(self.faults.len());
        }
        let first = &self.faults[0];
        let last = if first == &fault.message { String::new() } else { format!(", the last after: {fault}") };
        Err(Fault::passing(format!(
            "{first}\ngave up after {} restarts without a new checkpoint or snapshot (`recovery.max_restarts`){last}",
            self.allowed
        )))
    }
}
