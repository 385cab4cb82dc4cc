//! Gives the columns and cameras of a run's datasets their places in its model, by name.

use std::collections::{HashMap, HashSet};

use lockstep_store::{Result, require};

use crate::dataset::{Adaptation, Dataset};
use crate::names::{are_named, canonical, short_name};
use crate::robot::{Robot, View};
use crate::slots::Slots;
use crate::units::Units;

/// How the datasets of a run are to share one model.
pub struct Matching<'a> {
    /// The units of the datasets that the initial weights were trained on.
    pub earlier: &'a [Units],
    /// The run or export that has those weights, for messages.
    pub source: &'a str,
    /// The model's columns.
    pub width: usize,
    /// Whether to match by name. If not, each robot's columns and cameras stay in the order of its recording.
    pub by_name: bool,
}

/// One of a run's datasets.
pub struct Member {
    /// The dataset, with the adaptation that it has so far.
    pub dataset: Dataset,
    /// Whether the run has trained on it, so that its adaptation must stay.
    pub is_settled: bool,
}

/// A column's name, and whether it is learnt relative to the state.
type Key = (String, bool);

/// The model's columns of the state, or of the action, that have a meaning so far.
#[derive(Default)]
struct Known {
    by_name: HashMap<String, Vec<Meaning>>,
    used: HashSet<usize>,
}

struct Meaning {
    slot: usize,
    is_relative: bool,
    /// The rate of an action column, since a chunk means another motion at another rate.
    rate: Option<f64>,
    /// Whether the run trains it so. If only the first weights have it, it may be trained on at another rate.
    is_claimed: bool,
}

#[derive(Default)]
struct Model<'a> {
    state: Known,
    action: Known,
    views: HashMap<String, View>,
    /// Each camera's place among the images.
    cameras: HashMap<String, usize>,
    /// The cameras of all the run's datasets.
    cameras_of_run: HashSet<String>,
    robots: Vec<(&'a Robot, String)>,
}

impl Matching<'_> {
    /// Returns the adapted datasets, and a line for each kind of thing that is new to the model.
    pub fn adapt(&self, members: &[Member]) -> Result<(Vec<Dataset>, Vec<String>)> {
        let cameras = members.iter().flat_map(|member| &member.dataset.robot().cameras);
        let cameras_of_run = cameras.map(|camera| short_name(&camera.name)).collect();
        let mut model = Model { cameras_of_run, ..Model::default() };
        for member in members.iter().filter(|member| member.is_settled) {
            let robot = member.dataset.robot();
            model.learn(robot, &member.dataset.slots(), true, member.dataset.url());
        }
        self.earlier.iter().for_each(|units| model.learn(&units.robot, &units.slots(), false, self.source.into()));

        let first = members[0].dataset.text_encoding();
        let hashes_text = members.iter().any(|member| member.dataset.text_encoding() != first);
        let mut datasets = Vec::new();
        let mut notes = Vec::new();
        for Member { dataset, is_settled } in members {
            if *is_settled || dataset.has_nodes() {
                datasets.push(dataset.clone());
                continue;
            }
            let robot = dataset.robot();
            let mut slots = Slots::in_order(robot);
            if self.by_name {
                slots = model.place(dataset, self.width, &mut notes)?;
                model.learn(robot, &slots, true, dataset.url());
            }
            let scaled = if self.by_name { on_shared_scale(dataset, members) } else { dataset.clone() };
            datasets.push(scaled.adapted(Adaptation {
                slots: Some(slots).filter(|slots| *slots != Slots::in_order(robot)),
                hashes_text: hashes_text && dataset.text_encoding().is_some(),
                ..scaled.adaptation().clone()
            }));
        }
        Ok((datasets, notes))
    }
}

fn on_shared_scale(dataset: &Dataset, members: &[Member]) -> Dataset {
    let alike = Vec::from_iter(members.iter().filter(|other| dataset.shares_scale_with(&other.dataset)));
    let settled =
        alike.iter().find(|other| other.is_settled).map(|other| dataset.scaled_as(&other.dataset.units(), true));
    settled.unwrap_or_else(|| dataset.widened_to(alike.iter().map(|other| &other.dataset)))
}

impl<'a> Model<'a> {
    fn learn(&mut self, robot: &'a Robot, slots: &Slots, is_claimed: bool, url: String) {
        self.state.learn(state_keys(robot), &slots.state, None, is_claimed);
        self.action.learn(action_keys(robot), &slots.action, Some(robot.rate_hz), is_claimed);
        for (camera, view) in robot.tiled_cameras() {
            self.views.entry(short_name(&camera.name)).or_insert(slots.views[view as usize]);
        }
        for (index, camera) in robot.cameras.iter().enumerate() {
            self.cameras.entry(short_name(&camera.name)).or_insert(slots.camera(index));
        }
        self.robots.push((robot, url));
    }

    fn place(&self, dataset: &Dataset, width: usize, notes: &mut Vec<String>) -> Result<Slots> {
        let robot = dataset.robot();
        let url = dataset.url();
        for (other, source) in &self.robots {
            let roles = [
                ("state", robot.own_state_names(), other.own_state_names()),
                ("action", &robot.action_names, &other.action_names),
            ];
            for (role, own, theirs) in roles {
                let could_be_one_robot = own.len() == theirs.len() || robot.name == other.name;
                require!(
                    own == theirs || (are_named(own) && are_named(theirs)) || !could_be_one_robot,
                    "cannot match the {} {role} columns of {url} with the {} of {source}, as {} does not name them; \
                     name them in meta/info.json and import it again, or give --set data.match_by=place",
                    own.len(),
                    theirs.len(),
                    if are_named(own) { source } else { &url }
                );
            }
        }
        let (state, new_inputs) = self.state.place(&state_keys(robot), None, width);
        let (action, new_targets) = self.action.place(&action_keys(robot), Some(robot.rate_hz), width);

        let cameras = robot.cameras.iter().map(|camera| short_name(&camera.name));
        let named = |names: Vec<String>, new: Vec<usize>| Vec::from_iter(new.into_iter().map(|at| names[at].clone()));
        let news = [
            ("state columns", named(robot.input_names(), new_inputs)),
            ("action columns", named(robot.target_names(), new_targets)),
            ("cameras", cameras.filter(|name| !self.cameras.contains_key(name)).collect()),
        ];
        for (what, names) in news.iter().filter(|(_, names)| !names.is_empty() && !self.robots.is_empty()) {
            notes.push(format!("new {what} in {url}: {}", names.join(", ")));
        }
        let alike = Vec::from_iter(self.robots.iter().filter(|(other, _)| other.is_like(robot)));
        if let Some((other, source)) = alike.first()
            && alike.iter().all(|(other, _)| other.rate_hz != robot.rate_hz)
        {
            notes.push(format!("new rate in {url}: {} Hz, where {source} has {} Hz", robot.rate_hz, other.rate_hz));
        }
        Ok(Slots { state, action, views: self.views_of(robot), cameras: self.cameras_of(robot) })
    }

    /// A known camera goes where the model has it. A new one takes the first place that no camera of the run has, which
    /// may be that of a camera that only the first weights saw.
    fn cameras_of(&self, robot: &Robot) -> Vec<usize> {
        let mut taken = HashSet::new();
        let known = robot.cameras.iter().map(|camera| self.cameras.get(&short_name(&camera.name)).copied());
        let known = Vec::from_iter(known.map(|place| place.filter(|&place| taken.insert(place))));
        taken.extend(self.cameras_of_run.iter().filter_map(|name| self.cameras.get(name)));
        let mut free = (0..).filter(|place| !taken.contains(place));
        let places = Vec::from_iter(known.into_iter().filter_map(|place| place.or_else(|| free.next())));
        if places.iter().copied().eq(0..places.len()) { Vec::new() } else { places }
    }

    /// A known camera goes where the model has it. The others stay where they are, unless that place is then taken.
    fn views_of(&self, robot: &Robot) -> [View; 3] {
        let mut views = [None; 3];
        for (camera, view) in robot.tiled_cameras() {
            let known = self.views.get(&short_name(&camera.name)).copied();
            views[view as usize] = known.filter(|_| !views.contains(&known));
        }
        let has_camera = |view: &View| robot.cameras.iter().any(|camera| camera.view == Some(*view));
        let (with_camera, black): (Vec<View>, Vec<View>) = View::ALL.into_iter().partition(has_camera);
        for own in with_camera.into_iter().chain(black) {
            let free = [own].into_iter().chain(View::ALL).find(|&view| !views.contains(&Some(view)));
            views[own as usize] = views[own as usize].or(free);
        }
        views.map(|view| view.expect("there are as many places as views"))
    }
}

impl Known {
    fn learn(&mut self, keys: Vec<Key>, slots: &[usize], rate: Option<f64>, is_claimed: bool) {
        for ((name, is_relative), &slot) in keys.into_iter().zip(slots) {
            let known = self.by_name.entry(name).or_default();
            let meaning = Meaning { slot, is_relative, rate, is_claimed };
            match known.iter_mut().find(|known| (known.slot, known.is_relative) == (slot, is_relative)) {
                Some(known) if !known.is_claimed => *known = meaning,
                Some(_) => {}
                None => known.push(meaning),
            }
            self.used.insert(slot);
        }
    }

    /// The slot of each column, and the columns that are new. Those get slots without a meaning while there are any.
    fn place(&self, keys: &[Key], rate: Option<f64>, width: usize) -> (Vec<usize>, Vec<usize>) {
        let meanings = |name: &String| self.by_name.get(name).into_iter().flatten();
        let mut taken = HashSet::new();
        let known = |(name, is_relative): &Key| {
            let alike = || meanings(name).filter(|known| known.is_relative == *is_relative && known.slot < width);
            let fits = alike().filter(|known| known.rate == rate).chain(alike().filter(|known| !known.is_claimed));
            fits.map(|known| known.slot).find(|&slot| taken.insert(slot))
        };
        let mut slots: Vec<Option<usize>> = keys.iter().map(known).collect();
        let new = Vec::from_iter((0..keys.len()).filter(|&column| slots[column].is_none()));

        // A model tells two uses of the same columns apart by the slots that are filled, so one slot must differ.
        let is_second_use = new.iter().any(|&column| meanings(&keys[column].0).any(|known| known.is_claimed));
        let unused = (0..).filter(|slot| !self.used.contains(slot));
        let unused = unused.enumerate().take_while(|&(count, slot)| slot < width || (count == 0 && is_second_use));
        for (&column, (_, slot)) in new.iter().rev().take(unused.clone().count()).rev().zip(unused) {
            slots[column] = Some(slot);
            taken.insert(slot);
        }
        let share = |(column, slot): (usize, Option<usize>)| {
            slot.or_else(|| [column].into_iter().chain(0..).find(|&slot| taken.insert(slot))).expect("slots never end")
        };
        (slots.into_iter().enumerate().map(share).collect(), new)
    }
}

fn state_keys(robot: &Robot) -> Vec<Key> {
    comparable(robot.input_names(), robot.own_state_names()).map(|name| (name, false)).collect()
}

fn action_keys(robot: &Robot) -> Vec<Key> {
    let names = comparable(robot.target_names(), &robot.action_names);
    names.enumerate().map(|(column, name)| (name, robot.is_delta(column))).collect()
}

/// A place says something only among as many columns.
fn comparable(names: Vec<String>, recorded: &[String]) -> impl Iterator<Item = String> + use<> {
    let among = if are_named(recorded) { String::new() } else { format!(" of {}", recorded.len()) };
    names.into_iter().map(move |name| canonical(&name) + &among)
}
