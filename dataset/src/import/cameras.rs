//! Which of a recording's cameras goes where in the tiled image.

use super::meta::Info;
use crate::error::require;
use crate::{Camera, Error, Result, View};

/// The cameras in order of view.
pub(super) fn choose(info: &Info, wanted: Option<&[String]>, warnings: &mut Vec<String>) -> Result<Vec<Camera>> {
    let of_type = |dtype: &str| -> Vec<&str> {
        let colour = info.features.iter().filter(|(_, feature)| feature.dtype == dtype && !feature.is_depth());
        colour.map(|(name, _)| name.as_str()).collect()
    };
    let (videos, images) = (of_type("video"), of_type("image"));
    if let Some(wanted) = wanted {
        return as_listed(wanted, &videos);
    }
    require!(
        images.is_empty(),
        "the pictures of {} are inside the tables, and this version reads only videos; \
         name the other cameras with --cameras, or use --cameras none",
        images.join(", ")
    );
    by_name(videos, warnings)
}

fn as_listed(wanted: &[String], videos: &[&str]) -> Result<Vec<Camera>> {
    require!(wanted.len() <= View::ALL.len(), "--cameras takes at most three: head, left wrist, right wrist");
    let mut cameras: Vec<Camera> = Vec::new();
    for (wanted, view) in wanted.iter().zip(View::ALL) {
        let suffix = format!(".{wanted}");
        let found: Vec<_> = videos.iter().filter(|&name| name == wanted || name.ends_with(&suffix)).collect();
        let [&name] = found[..] else {
            let known = if videos.is_empty() { "none".into() } else { videos.join(", ") };
            return Err(Error::Invalid(format!("--cameras {wanted} does not name one colour video; use {known}")));
        };
        require!(cameras.iter().all(|camera| camera.name != name), "--cameras names {name} twice");
        cameras.push(Camera { name: name.into(), view });
    }
    Ok(cameras)
}

fn by_name(mut rest: Vec<&str>, warnings: &mut Vec<String>) -> Result<Vec<Camera>> {
    let all = rest.join(", ");
    let mut places = View::ALL.map(|view| rest.iter().position(|name| suits(name, view)).map(|at| rest.remove(at)));
    let free: Vec<_> = places.iter_mut().filter(|place| place.is_none()).collect();
    require!(
        free.is_empty() || rest.len() <= free.len(),
        "cannot tell which cameras to use; give --cameras HEAD,LEFT_WRIST,RIGHT_WRIST from {all}"
    );
    if free.is_empty() && !rest.is_empty() {
        warnings.push(format!("the image has room for three cameras, so these are left out: {}", rest.join(", ")));
    }
    // The head's place is filled first, so by a camera that is not on a wrist.
    rest.sort_by_key(|name| on_wrist(&name.to_lowercase()));
    free.into_iter().zip(rest).for_each(|(place, name)| *place = Some(name));
    let placed = places.into_iter().zip(View::ALL);
    Ok(placed.filter_map(|(name, view)| Some(Camera { name: name?.into(), view })).collect())
}

fn suits(name: &str, view: View) -> bool {
    let name = name.to_lowercase();
    match view {
        View::Head => !on_wrist(&name) && ["head", "high", "top", "front"].iter().any(|word| name.contains(word)),
        View::LeftWrist => on_wrist(&name) && name.contains("left"),
        View::RightWrist => on_wrist(&name) && name.contains("right"),
    }
}

fn on_wrist(name: &str) -> bool {
    ["wrist", "hand", "gripper"].iter().any(|word| name.contains(word))
}
