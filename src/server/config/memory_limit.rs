//! How much memory this process may use.

use std::fs::read_to_string;
use std::path::Path;

/// The least of the machine's memory and the limits of this process's cgroup and its ancestors.
pub(super) fn memory_limit() -> Option<usize> {
    let read = |path| read_to_string(path).unwrap_or_default();
    let (groups, mounts) = (read("/proc/self/cgroup"), read("/proc/self/mountinfo"));
    let of_cgroups = mounts.lines().filter_map(|mount| limit_under(mount, &groups));
    of_cgroups.chain(kibibytes("/proc/meminfo", "MemTotal:").map(|total| total.saturating_mul(1024))).min()
}

/// A figure from a file of lines such as `MemTotal: 1024 kB`.
pub(in crate::server) fn kibibytes(file: &str, label: &str) -> Option<usize> {
    read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

/// The limit in one line of `mountinfo`, if that is a cgroup hierarchy with the memory controller.
fn limit_under(mount: &str, groups: &str) -> Option<usize> {
    let (place, kind) = mount.split_once(" - ")?;
    let (controller, files): (_, &[_]) = match kind.split(' ').collect::<Vec<_>>()[..] {
        // Past `memory.high` the kernel throttles the process.
        ["cgroup2", ..] => ("", &["memory.max", "memory.high"]),
        ["cgroup", _, options] if has(options, "memory") => ("memory", &["memory.limit_in_bytes"]),
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has(controllers, controller).then_some(path)
    })?;
    let mut fields = place.split(' ').skip(3).map(|field| field.replace("\\040", " ").replace("\\134", "\\"));
    // A container may have only its own part of the hierarchy mounted.
    let (root, mount_point) = (fields.next()?, fields.next()?);
    let folders =
        Path::new(group).strip_prefix(root).ok()?.ancestors().map(|group| Path::new(&mount_point).join(group));
    let limits = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    // Where there is no limit, version 2 has `max` and version 1 a huge number.
    limits.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).min()
}

fn has(list: &str, name: &str) -> bool {
    list.split(',').any(|item| item == name)
}
