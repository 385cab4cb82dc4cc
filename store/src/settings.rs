//! A provider's settings, from environment variables.

use std::str::FromStr;

use url::Url;

use crate::error::Result;
use crate::{Variables, invalid, require};

/// The variables of one provider that the library knows, as its configuration keys.
pub(crate) fn settings<'a, Key: FromStr>(
    variables: &'a Variables,
    prefix: &'a str,
) -> impl Iterator<Item = (Key, &'a str)> {
    let own = variables.iter().filter(move |(name, value)| name.starts_with(prefix) && !value.is_empty());
    own.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value.as_str())))
}

/// Checks a custom endpoint, and returns the part of it that is safe to show. `variable` is the one that sets it.
pub(crate) fn origin(endpoint: Option<String>, allow_http: Option<String>, variable: &str) -> Result<Option<String>> {
    let Some(endpoint) = endpoint else { return Ok(None) };
    let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.filter(|_| !endpoint.contains(char::is_whitespace));
    let url = url.ok_or_else(|| invalid!("{variable} must be a URL such as https://HOST:PORT"))?;
    let origin = url.origin().ascii_serialization();
    let allowed = allow_http.is_some_and(|text| is_true(&text));
    let provider = variable.split('_').next().unwrap_or_default();
    require!(
        url.scheme() == "https" || allowed,
        "the endpoint {origin} is not encrypted; use https, or set {provider}_ALLOW_HTTP=true"
    );
    Ok(Some(origin))
}

/// Whether the library takes a setting's value for yes.
pub(crate) fn is_true(text: &str) -> bool {
    ["1", "true", "on", "yes", "y"].contains(&&*text.to_lowercase())
}
