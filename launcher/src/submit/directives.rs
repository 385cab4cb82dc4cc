//! The `#SBATCH` lines of a job. `--sbatch` comes first, then our flags and the lines that the job needs, then the
//! `SBATCH_*` variables, and last the estimate of memory.
//!
//! sbatch itself ranks variables above a script's lines, and refuses two options that ask for the same thing in
//! different ways. So whatever loses is left out, or unset.

use anyhow::Result;

use super::Job;
use crate::cli::{Size, Slurm};
use crate::exit::{bad_input, require};

/// The short options that have a variable, or that we read.
const SHORT: [(char, &str); 19] = [
    ('A', "account"),
    ('a', "array"),
    ('C', "constraint"),
    ('c', "cpus-per-task"),
    ('e', "error"),
    ('G', "gpus"),
    ('i', "input"),
    ('J', "job-name"),
    ('k', "no-kill"),
    ('M', "clusters"),
    ('m', "distribution"),
    ('N', "nodes"),
    ('n', "ntasks"),
    ('O', "overcommit"),
    ('o', "output"),
    ('p', "partition"),
    ('q', "qos"),
    ('S', "core-spec"),
    ('t', "time"),
];
/// The variables that are not `SBATCH_` and their option's name in capitals.
const IRREGULAR: [(&str, &str); 8] = [
    ("SBATCH_ARRAY_INX", "array"),
    ("SBATCH_BURST_BUFFER", "bb"),
    ("SBATCH_CPU_FREQ_REQ", "cpu-freq"),
    ("SBATCH_MEM_PER_NODE", "mem"),
    ("SBATCH_REQ_SWITCH", "switches"),
    ("SBATCH_TIMELIMIT", "time"),
    ("SLURM_CLUSTERS", "clusters"),
    ("SLURM_HINT", "hint"),
];

/// One option of sbatch, by its long name.
struct Setting {
    option: String,
    value: String,
}

/// What the user has asked of sbatch.
pub struct Directives {
    /// Each line with its meaning. Later ones override earlier ones.
    given: Vec<(String, Setting)>,
    /// Each variable that sbatch reads, with its meaning.
    variables: Vec<(String, Setting)>,
}

impl Setting {
    fn of_line(line: &str) -> Setting {
        let (option, value) = match line.strip_prefix("--") {
            Some(long) => long.split_once(['=', ' ']).unwrap_or((long, "")),
            None => {
                let short = SHORT.iter().find(|(letter, _)| line[1..].starts_with(*letter));
                short.map_or((line, ""), |(_, long)| (long, &line[2..]))
            }
        };
        Setting { option: option.into(), value: value.trim().trim_matches(['"', '\'']).into() }
    }

    fn of_variable(name: &str, value: String) -> Option<Setting> {
        let option = match IRREGULAR.iter().find(|(variable, _)| *variable == name) {
            Some((_, option)) => (*option).into(),
            None => name.strip_prefix("SBATCH_")?.to_lowercase().replace('_', "-"),
        };
        Some(Setting { option, value })
    }

    /// What it decides. Options with the same topic exclude one another.
    fn topic(&self) -> &str {
        match &*self.option {
            "gpus" | "gpus-per-node" | "gpus-per-task" | "gpus-per-socket" => "gpus",
            "gres" if self.gres_gpus().next().is_some() => "gpus",
            "cpus-per-task" | "cpus-per-gpu" => "cpus",
            "mem" | "mem-per-cpu" | "mem-per-gpu" => "mem",
            "ntasks" | "ntasks-per-node" | "tasks-per-node" | "ntasks-per-gpu" => "ntasks",
            "requeue" | "no-requeue" => "requeue",
            option => option,
        }
    }

    /// The items of a list such as `gpu:h100:8,tmpdisk:100` that are GPUs.
    fn gres_gpus(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').filter(|item| item.split(':').next() == Some("gpu"))
    }
}

/// sbatch takes several options on one line. One with quotes stays whole, since a dash may be part of its text.
fn options_of(line: &str) -> Vec<String> {
    if line.contains(['"', '\'']) {
        return vec![line.into()];
    }
    line[1..].split(" -").map(|option| format!("-{}", option.trim_end())).collect()
}

/// The GPUs in items such as `8`, `h100:8` or `gpu:h100`.
fn count<'a>(items: impl Iterator<Item = &'a str>) -> usize {
    items.map(|item| item.rsplit(':').next().and_then(|last| last.parse::<u16>().ok()).map_or(1, usize::from)).sum()
}

impl Directives {
    /// Checks the flags. `variables` is the environment.
    pub fn new(arguments: &Slurm, variables: impl Iterator<Item = (String, String)>) -> Result<Directives> {
        let Slurm { submit, partition, account, time, sbatch, .. } = arguments;
        let named = [("partition", partition), ("account", account), ("time", time)];
        let mut lines = Vec::new();
        for (option, value) in named.into_iter().filter_map(|(option, value)| Some((option, value.as_ref()?))) {
            let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:+@/".contains(c));
            require!(is_plain && !value.is_empty(), "--{option} {value:?} is not a value that Slurm takes");
            lines.push(format!("--{option}={value}"));
        }
        for line in sbatch {
            let is_option = line.starts_with('-') && !line.contains(char::is_control);
            require!(is_option, "--sbatch {line:?} must be one option of sbatch, such as --sbatch=--qos=high");
            lines.extend(options_of(line));
        }
        let given = lines.into_iter().map(|line| (line.clone(), Setting::of_line(&line))).collect();
        let variables = variables.filter_map(|(name, value)| Some((name.clone(), Setting::of_variable(&name, value)?)));
        let directives = Directives { given, variables: variables.collect() };
        require!(
            directives.has_one_task_per_node() || submit.train.recipe.ranks.is_some(),
            "a job has one task on each node, which starts a rank for each GPU; to set the tasks with --sbatch, \
             also give --ranks, the ranks of each task"
        );
        require!(
            directives.given("job-name").is_none() || submit.sweep.is_empty(),
            "a sweep finds its queued jobs by their names; give --name in place of --sbatch=--job-name"
        );
        Ok(directives)
    }

    fn given(&self, topic: &str) -> Option<&Setting> {
        self.given.iter().map(|(_, setting)| setting).rfind(|setting| setting.topic() == topic)
    }

    fn has_one_task_per_node(&self) -> bool {
        self.given("ntasks").is_none_or(|tasks| tasks.option.ends_with("-per-node") && tasks.value == "1")
    }

    /// The value that a flag or else a variable gives to a topic, such as `time`.
    pub fn value(&self, topic: &str) -> Option<&str> {
        let of_variable = || self.variables.iter().map(|(_, setting)| setting).find(|own| own.topic() == topic);
        self.given(topic).or_else(of_variable).map(|setting| &*setting.value)
    }

    /// The job's size, once `--sbatch` has had its say. The ranks follow from it.
    pub fn size(&self, mut size: Size) -> Result<Size> {
        if let Some(Setting { value, .. }) = self.given("nodes") {
            let unusable = |cure| bad_input!("--sbatch=--nodes={value} is no number of nodes; {cure}");
            size.nodes = Some(value.parse().map_err(unusable)?);
        }
        let Some(setting) = self.given("gpus") else { return Ok(size) };
        let listed = count(setting.value.split(','));
        let gpus = match &*setting.option {
            "gres" => count(setting.gres_gpus()),
            "gpus-per-node" => listed,
            "gpus-per-task" if self.has_one_task_per_node() => listed,
            "gpus" => {
                let nodes = size.fewest_nodes().unwrap_or(size.nodes());
                require!(
                    listed.is_multiple_of(nodes) && !setting.value.contains(','),
                    "--sbatch=--gpus={} cannot be spread evenly over {nodes} nodes; change it, or --nodes",
                    setting.value
                );
                listed / nodes
            }
            _ => size.gpus_per_node(),
        };
        size.gpus_per_node = Some(u16::try_from(gpus).map_err(|_| bad_input!("no node has {gpus} GPUs"))?);
        Ok(size)
    }

    /// Given a range of nodes and the tasks of each, sbatch takes only the fewest nodes.
    pub fn leaves_tasks_to_srun(&self, job: &Job) -> bool {
        job.fewest_nodes.is_some_and(|fewest| fewest < job.nodes) && self.given("ntasks").is_none()
    }

    /// All of a job's lines. `memory_mib` is the estimate for a node.
    pub fn lines(&self, job: &Job, cpus: usize, memory_mib: Option<usize>) -> Vec<String> {
        // A short job must get to train before it is warned.
        let grace = job.config.recovery.grace_seconds;
        let warning = self.value("time").and_then(limit_seconds).map_or(grace, |limit| grace.min(limit / 4));
        let mut lines = vec![
            format!("--job-name={}", job.name),
            format!("--nodes={}{}", job.fewest_nodes.map_or(String::new(), |fewest| format!("{fewest}-")), job.nodes),
        ];
        if !self.leaves_tasks_to_srun(job) {
            lines.push("--ntasks-per-node=1".into());
        }
        lines.push(format!("--cpus-per-task={cpus}"));
        if job.is_elastic() {
            lines.push("--no-kill".into());
        }
        if job.gpus_per_node > 0 {
            lines.push(format!("--gpus-per-node={}", job.gpus_per_node));
        }
        if let Some(mib) = memory_mib.filter(|_| self.value("mem").is_none()) {
            lines.push(format!("--mem={mib}M"));
        }
        lines.extend(["--output=lockstep-%j.log", "--open-mode=append", "--requeue", "--export=ALL"].map(String::from));
        lines.push(format!("--signal=USR1@{warning}"));
        lines.retain(|line| self.given(Setting::of_line(line).topic()).is_none());

        // Slurm may spread a total of GPUs unevenly, and takes a type only if both options name it.
        if let Some(total) = self.given("gpus").filter(|setting| setting.option == "gpus") {
            let kind = total.value.rfind(':').map_or("", |colon| &total.value[..=colon]);
            lines.push(format!("--gpus-per-node={kind}{}", job.gpus_per_node));
        }
        lines.extend(self.given.iter().map(|(line, _)| line.clone()));
        lines
    }

    /// The variables that would override one of `lines`, or clash with it.
    pub fn overriding_variables(&self, lines: &[String]) -> Vec<&str> {
        let settings = Vec::from_iter(lines.iter().map(|line| Setting::of_line(line)));
        // The log is on standard error, a job without GPUs has no line for them, and a range has none for tasks.
        let is_ours = |variable: &Setting| ["error", "gpus", "ntasks"].contains(&variable.topic());
        let is_set = |variable: &Setting| {
            settings.iter().any(|setting| setting.topic() == variable.topic() || setting.option == variable.option)
        };
        let losing = self.variables.iter().filter(|(_, variable)| is_ours(variable) || is_set(variable));
        losing.map(|(name, _)| &**name).collect()
    }
}

/// sbatch's `--time`: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. `None` for no limit.
fn limit_seconds(time: &str) -> Option<u64> {
    let numbers: Vec<u64> =
        time.split(['-', ':']).map(|part| part.parse::<u32>().ok().map(u64::from)).collect::<Option<_>>()?;
    let first_unit = match (time.contains('-'), numbers.len()) {
        (true, _) => 0,
        (false, 3) => 1,
        (false, _) => 2,
    };
    let seconds: u64 = numbers.iter().zip(&[86_400, 3600, 60, 1][first_unit..]).map(|(count, unit)| count * unit).sum();
    (seconds > 0).then_some(seconds.next_multiple_of(60))
}

#[cfg(test)]
mod tests {
    use super::limit_seconds;

    #[test]
    fn every_form_of_a_time_limit_is_read() {
        let minutes = ["90", "1:30", "15:00:00", "1-2", "1-0:30", "0-1:02:00", "0", "UNLIMITED"]
            .map(|time| limit_seconds(time).map(|seconds| seconds / 60));
        assert_eq!(minutes, [Some(90), Some(2), Some(900), Some(1560), Some(1470), Some(62), None, None]);
    }
}
