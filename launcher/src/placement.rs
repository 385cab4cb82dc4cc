//! Who this process is within its job, from the variables of whatever started it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::Result;
use lockstep_trainer::hardware::Hardware;

use crate::exit::{bad_input, require};
use crate::slurm_task;

const MAX_SUPERVISORS: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Launcher {
    #[default]
    Nobody,
    /// torchrun, or anything else that sets `RANK` and `WORLD_SIZE`.
    Variables,
    Mpirun,
    Slurm,
    Kubernetes,
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub launcher: Launcher,
    /// This supervisor's number. Number 0 leads, until it is lost.
    pub index: usize,
    pub count: usize,
    /// Its number on this machine, if it stands for one GPU rather than for the machine.
    pub local_index: Option<usize>,
    /// How many of the supervisors make a node: more than one only if each stands for a GPU.
    pub per_node: usize,
    pub on_one_machine: bool,
    /// Whether an MPI library could join the job's processes.
    pub has_mpi: bool,
    /// The same on all of the job's supervisors.
    pub job: String,
    /// The machine, as the scheduler calls it.
    pub node: String,
    pub leader_host: Option<String>,
    /// 0 lets the system choose.
    pub port: u16,
    /// What a job file has asked the scheduler for.
    pub promised_gpus: Option<usize>,
    pub allocated_gpus: Option<usize>,
    pub allocated_cpus: Option<usize>,
}

struct Variables(BTreeMap<String, String>);

impl Variables {
    fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.text(name).is_some())
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            let kind = if name.ends_with("PORT") { "a port" } else { "a whole number" };
            text.parse().map_err(|_| bad_input!("{name} is {text:?}, which is not {kind}; correct or unset it"))
        };
        self.text(name).map(parse).transpose()
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join(" ")
    }
}

impl Placement {
    pub fn alone() -> Placement {
        let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Placement { count: 1, per_node: 1, on_one_machine: true, node, ..Placement::default() }
    }

    pub fn of_this_process() -> Result<Placement> {
        let variables = std::env::vars_os();
        let variables = variables.map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let placement = Placement::from(variables)?;
        let Placement { launcher, index, count, .. } = placement;
        if launcher == Launcher::Slurm && index == 0 && count > 1 && slurm_task::is_started_by_shell() {
            tracing::info!("training alone, as a shell has started only this process; `srun` starts one on each task");
            return Ok(Placement::alone());
        }
        Ok(placement)
    }

    fn from(variables: impl Iterator<Item = (String, String)>) -> Result<Placement> {
        let env = Variables(variables.collect());
        let alone = Placement::alone();
        // The innermost launcher counts: torchrun and mpirun can both run inside a Slurm step or a pod.
        let launchers = [
            (Launcher::Variables, "RANK", "WORLD_SIZE", "LOCAL_RANK"),
            (Launcher::Mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
            // A batch script's own shell has SLURM_PROCID too, but no step.
            (Launcher::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
            (Launcher::Kubernetes, "JOB_COMPLETION_INDEX", "WORLD_SIZE", ""),
        ];
        let found = launchers.into_iter().find(|(_, index, count, _)| env.has(&[index, count]));
        let Some((launcher, index_name, count_name, local_name)) = found else { return Ok(alone) };
        let (index, count) = (env.number(index_name)?.unwrap_or(0), env.number(count_name)?.unwrap_or(1));
        require!(
            index < count && count <= MAX_SUPERVISORS,
            "{index_name} is {index} and {count_name} is {count}; \
                 the first must be below the second, and the second at most {MAX_SUPERVISORS}"
        );

        let leader_host = env.text("MASTER_ADDR");
        let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let mut placement = Placement {
            launcher,
            index,
            count,
            local_index: env.number(local_name)?,
            on_one_machine: count == 1 || leader_host.as_deref().is_some_and(is_loopback),
            job: env.joined(&["LOCKSTEP_JOB", "TORCHELASTIC_RUN_ID", "MASTER_PORT"]),
            node: env.text("LOCKSTEP_NODE").or(env.text("SLURMD_NODENAME")).unwrap_or(alone.node.clone()),
            leader_host,
            promised_gpus: env.number("LOCKSTEP_GPUS")?.filter(|&gpus| gpus > 0),
            // torchrun's own store listens at MASTER_PORT.
            port: env.number("MASTER_PORT")?.filter(|_| !env.has(&["TORCHELASTIC_RUN_ID"])).unwrap_or(0),
            ..alone
        };
        match launcher {
            Launcher::Variables => {
                let local_count = env.number::<usize>("LOCAL_WORLD_SIZE")?;
                placement.on_one_machine = local_count.map_or(placement.on_one_machine, |local| local == count);
                placement.per_node = local_count.unwrap_or(1);
            }
            Launcher::Mpirun => {
                placement.per_node = env.number("OMPI_COMM_WORLD_LOCAL_SIZE")?.unwrap_or(1);
                placement.on_one_machine = placement.per_node == count;
                placement.has_mpi = true;
                placement.job = env.joined(&["PMIX_NAMESPACE", "SLURM_JOB_ID"]);
            }
            Launcher::Slurm => {
                let nodes = env.number::<usize>("SLURM_STEP_NUM_NODES")?;
                placement.local_index = placement.local_index.filter(|_| nodes != Some(count));
                placement.per_node = nodes.and_then(|nodes| count.checked_div(nodes)).unwrap_or(1);
                placement.on_one_machine |= nodes == Some(1);
                placement.has_mpi = env.has(&["PMIX_RANK"]);
                placement.job = env.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]);
                placement.allocated_gpus = env.number("SLURM_GPUS_ON_NODE")?.filter(|&gpus| gpus > 0);
                placement.allocated_cpus = env.number("SLURM_CPUS_PER_TASK")?;
            }
            Launcher::Kubernetes | Launcher::Nobody => {}
        }
        placement.per_node = placement.per_node.clamp(1, count);
        Ok(placement)
    }

    /// How many ranks this supervisor starts unless it is told.
    pub fn default_ranks(&self, hardware: Hardware) -> usize {
        match (self.local_index, hardware.gpus) {
            (Some(_), _) => 1,
            (None, 0) => self.allocated_gpus.unwrap_or(1),
            (None, gpus) => gpus,
        }
    }

    /// Whether a supervisor that is stopped gets a successor, so that the others go on.
    pub fn is_replaced(&self) -> bool {
        self.launcher == Launcher::Kubernetes
    }

    /// Whether the leader's log ends up where this supervisor's does.
    pub fn shares_log(&self) -> bool {
        self.index > 0 && (matches!(self.launcher, Launcher::Slurm | Launcher::Mpirun) || self.local_index > Some(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(variables: &str) -> Result<Placement> {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Placement::from(pairs.map(|(name, value)| (name.into(), value.into())))
    }

    const STEP: &str = "SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=4 SLURM_GPUS_ON_NODE=8";

    #[test]
    fn a_batch_shell_and_a_sweep_of_pods_are_alone() {
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=32", "JOB_COMPLETION_INDEX=5", "RANK=3"] {
            assert_eq!(placed(variables).unwrap().count, 1, "{variables}");
        }
    }

    #[test]
    fn a_task_stands_for_its_node_or_for_one_gpu() {
        let ranks = |tasks, gpus| {
            placed(&format!("{STEP} SLURM_STEP_NUM_TASKS={tasks}")).unwrap().default_ranks(Hardware { gpus })
        };
        assert_eq!([ranks(4, 0), ranks(4, 6), ranks(32, 8)], [8, 6, 1]);
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let mpirun = format!("{STEP} SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=32");
        assert_eq!(placed(&mpirun).unwrap().index, 9);
        assert_eq!(placed(&format!("{mpirun} RANK=2 WORLD_SIZE=3")).unwrap().index, 2);
    }

    #[test]
    fn torchruns_port_is_left_to_torchrun() {
        let variables = "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500";
        assert_eq!(placed(variables).unwrap().port, 29500);
        assert_eq!(placed(&format!("{variables} TORCHELASTIC_RUN_ID=none")).unwrap().port, 0);
    }

    #[test]
    fn impossible_values_are_named() {
        for (variables, name) in [
            ("RANK=2 WORLD_SIZE=2", "RANK is 2"),
            ("RANK=x WORLD_SIZE=2", "RANK"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT"),
        ] {
            assert!(placed(variables).unwrap_err().to_string().contains(name));
        }
    }
}
