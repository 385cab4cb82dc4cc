//! Features, or some of their columns, as a user lists them: `observation.state[0-6],gripper`.

use std::ops::Range;

use lockstep_store::{Result, invalid, require};

use super::info::Info;
use super::pick::Pick;
use crate::names::canonical;

/// A column that is given without its feature is of the `standard` one, or else of just one of the `likely` ones.
pub fn parse(info: &Info, flag: &str, items: &[String], standard: Option<&str>, likely: &[&str]) -> Result<Vec<Pick>> {
    let known = info.numeric_features();
    let feature = |text: &str| known.iter().copied().find(|name| canonical(name) == canonical(text));
    let within = |feature: &str, text: &str| {
        Some(Pick { feature: feature.into(), columns: columns(&info.features[feature].names(), text)? })
    };
    let mut picks: Vec<Pick> = Vec::new();
    for item in split(items) {
        let bracketed = item.strip_suffix(']').and_then(|item| item.rsplit_once('['));
        let dotted = || item.match_indices('.').find_map(|(at, _)| within(feature(&item[..at])?, &item[at + 1..]));
        let bare = || {
            let elsewhere = Vec::from_iter(likely.iter().filter_map(|feature| within(feature, &item)));
            let usual = standard.and_then(|feature| within(feature, &item));
            usual.map(|pick| vec![pick]).or(Some(elsewhere).filter(|found| found.len() == 1))
        };
        let found = match (feature(&item), bracketed.and_then(|(name, inner)| Some((feature(name)?, inner)))) {
            (Some(feature), _) => Some(vec![Pick::whole(feature)]),
            (None, Some((feature, inner))) => inner.split(',').map(|text| within(feature, text)).collect(),
            (None, None) => dotted().map(|pick| vec![pick]).or_else(bare),
        };
        let unknown = || {
            let names = standard.map(|feature| info.features[feature].names().join(", ")).unwrap_or_default();
            let names = if names.is_empty() { names } else { format!(", and the columns {names}") };
            invalid!(
                "{flag} {item} is not a numeric feature, a column of one, or a range such as FEATURE[0-6]; \
                 {} lists {}{names}",
                info.origin(),
                known.join(", ")
            )
        };
        for pick in found.ok_or_else(unknown)? {
            let overlaps = |other: &Pick| {
                let (own, theirs) = (&pick.columns, &other.columns);
                other.feature == pick.feature && theirs.start < own.end && own.start < theirs.end
            };
            require!(!picks.iter().any(overlaps), "{flag} names {pick} twice");
            picks.push(pick);
        }
    }
    require!(!picks.is_empty(), "{flag} needs at least one of {}", known.join(", "));
    Ok(picks)
}

/// The places among `names` that a list of names, places and ranges means.
pub fn pick_places(flag: &str, items: &[String], names: &[String]) -> Result<Vec<usize>> {
    let of_item = |item: &String| {
        let found = columns(names, item).and_then(|columns| Pick { columns, ..Pick::whole("") }.within(names.len()));
        found.ok_or_else(|| invalid!("{flag} {item} is not among the columns {}", names.join(", ")))
    };
    Ok(split(items).iter().map(of_item).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The command line has cut the list at every comma, those in brackets too.
fn split(items: &[String]) -> Vec<String> {
    let mut whole: Vec<String> = Vec::new();
    for item in items.iter().map(|item| item.trim()).filter(|item| !item.is_empty()) {
        match whole.last_mut().filter(|last| last.matches('[').count() > last.matches(']').count()) {
            Some(open) => *open = format!("{open},{item}"),
            None => whole.push(item.into()),
        }
    }
    whole
}

/// A name, a place, a range `0-6` that includes its end, or a slice `0:7` that does not.
fn columns(names: &[String], text: &str) -> Option<Range<usize>> {
    let text = canonical(text);
    if let Some(at) = names.iter().position(|name| canonical(name) == text) {
        return Some(at..at + 1);
    }
    let number = |text: &str| text.trim().parse::<u16>().ok().map(usize::from);
    let range = match text.split_once(':') {
        Some((from, to)) => {
            let or = |text: &str, absent| if text.trim().is_empty() { Some(absent) } else { number(text) };
            or(from, 0)?..or(to, usize::MAX)?
        }
        None => {
            let (from, to) = text.split_once(['-', '–']).unwrap_or((&text, &text));
            number(from)?..number(to)? + 1
        }
    };
    Some(range).filter(|range| !range.is_empty())
}
