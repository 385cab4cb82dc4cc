//! How much memory this machine has for the job.

use std::path::Path;

/// The least of what the kernel reports as available, and of the limits of this process's control groups.
pub fn available() -> usize {
    let text = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let kibibytes =
        |line: &str| line.strip_prefix("MemAvailable:")?.trim_end_matches("kB").trim().parse::<usize>().ok();
    let mut least = text(Path::new("/proc/meminfo")).lines().find_map(kibibytes).map_or(usize::MAX, |free| free << 10);
    for line in text(Path::new("/proc/self/cgroup")).lines() {
        let (root, file, group) = match *Vec::from_iter(line.splitn(3, ':')) {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let limit = |group: &Path| text(&Path::new(root).join(group).join(file)).trim().parse::<usize>().ok();
        least = Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).fold(least, usize::min);
    }
    least
}
