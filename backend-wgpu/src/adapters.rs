//! Finds Vulkan adapters, and says why one cannot be used.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::Path;

use everyarch_backend_api::{Error, ErrorKind, Found, Result};
use wgpu::{Adapter, Backends, DeviceType, Features, InstanceFlags};

use crate::gpu::WORKGROUP_BYTES;
use crate::launch::MAX_ARGS;
use crate::memory;
use crate::refusals::CAPABILITIES;

pub(crate) const BACKEND: &str = "wgpu";

/// Every Vulkan adapter, discrete cards first and software last, and then any GPU that this user may
/// not open. Empty where there is no Vulkan.
pub fn probe() -> Vec<Found> {
    let Some(adapters) = adapters() else { return Vec::new() };
    let listed = adapters.iter().enumerate().map(|(index, adapter)| {
        let info = adapter.get_info();
        Found {
            backend: BACKEND,
            capabilities: CAPABILITIES,
            index: Some(index),
            memory: memory::measure(adapter, 0).ok().map(|memory| memory.total),
            software: info.device_type == DeviceType::Cpu,
            problem: shortfall(&info.name, adapter.features(), &adapter.limits()),
            name: info.name,
        }
    });
    listed.chain(closed_render_nodes(Path::new("/dev/dri"))).collect()
}

/// The adapter that [`probe`] numbers `index`, if it is usable.
pub(crate) fn select(index: usize) -> Result<Adapter> {
    let adapters = adapters().unwrap_or_default();
    let Some(adapter) = adapters.get(index) else {
        let message = format!("there is no Vulkan adapter {index}: {} found", adapters.len());
        return Err(Error::new(ErrorKind::Unsupported, message).help(match adapters.len() {
            0 => "install the Vulkan loader and your GPU's Vulkan driver (libvulkan1 and mesa-vulkan-drivers on Debian)",
            _ => "`everyarch devices` lists them",
        }));
    };
    match shortfall(&adapter.get_info().name, adapter.features(), &adapter.limits()) {
        Some(problem) => Err(problem),
        None => Ok(adapter.clone()),
    }
}

/// `None` if Vulkan does not start.
fn adapters() -> Option<Vec<Adapter>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: Backends::VULKAN,
        // wgpu would hide a driver that Khronos has not certified. The self-test judges it instead.
        flags: InstanceFlags::ALLOW_UNDERLYING_NONCOMPLIANT_ADAPTER,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    // SAFETY: the handle is only tested for presence.
    unsafe { instance.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let mut adapters = pollster::block_on(instance.enumerate_adapters(Backends::VULKAN));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => 1,
        DeviceType::Cpu => 2,
    });
    Some(adapters)
}

/// The first thing that the kernels need and an adapter lacks.
fn shortfall(name: &str, features: Features, limits: &wgpu::Limits) -> Option<Error> {
    let push_constants = if features.contains(Features::IMMEDIATES) { limits.max_immediate_size } else { 0 };
    let widest = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let needs = [
        ("threads in a workgroup", widest, 256),
        ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, WORKGROUP_BYTES),
        ("storage buffers in a shader", limits.max_storage_buffers_per_shader_stage, 8),
        ("workgroups in a dimension", limits.max_compute_workgroups_per_dimension, 65_535),
        ("bytes of push constants", push_constants, size_of::<[u32; MAX_ARGS]>() as u32),
    ];
    let (what, offered, needed) = needs.into_iter().find(|(_, offered, needed)| offered < needed)?;
    let message = format!("{name} allows {offered} {what}, and the kernels need {needed}");
    Some(Error::new(ErrorKind::Unsupported, message).help("update its Vulkan driver, or use --device cpu"))
}

/// Vulkan drivers leave out, without a word, a GPU whose render node they cannot open.
fn closed_render_nodes(folder: &Path) -> Vec<Found> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_node = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"renderD");
    let mut nodes: Vec<_> = entries.filter(is_node).map(|entry| entry.path()).collect();
    nodes.sort();
    let closed = nodes.iter().filter_map(|node| {
        let cause = OpenOptions::new().read(true).write(true).open(node).err()?;
        let help = match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                "join the group that owns it (usually `sudo usermod -aG render $USER`) and log in again; \
                 in a container, pass `--device /dev/dri` and `--group-add` with that group's number"
            }
            _ => "check with `dmesg` that the GPU's kernel driver loaded",
        };
        let message = format!("{} cannot be opened: {cause}", node.display());
        Some(Found {
            backend: BACKEND,
            capabilities: CAPABILITIES,
            index: None,
            name: format!("the GPU at {}", node.display()),
            memory: None,
            software: false,
            problem: Some(Error::new(ErrorKind::Unsupported, message).help(help)),
        })
    });
    closed.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_that_is_too_small_is_named_with_both_numbers() {
        let mut limits = wgpu::Limits { max_immediate_size: 128, ..wgpu::Limits::defaults() };
        assert!(shortfall("Card", Features::IMMEDIATES, &limits).is_none());
        limits.max_compute_invocations_per_workgroup = 128;
        let problem = shortfall("Card", Features::IMMEDIATES, &limits).unwrap();
        assert_eq!(problem.message, "Card allows 128 threads in a workgroup, and the kernels need 256");
    }

    #[test]
    fn only_render_nodes_that_do_not_open_are_reported() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("renderD128"), "").unwrap();
        // Not even root can open a folder for writing.
        fs::create_dir(folder.path().join("renderD129")).unwrap();
        fs::create_dir(folder.path().join("by-path")).unwrap();
        let [found] = &closed_render_nodes(folder.path())[..] else { panic!("expected one closed node") };
        let problem = found.problem.as_ref().unwrap();
        assert!(problem.message.contains("renderD129 cannot be opened") && problem.help.is_some());
    }
}
