//! The fields of a query or a form, and the relative URLs that carry them.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::problem::Problem;

#[derive(Clone, Default)]
pub(super) struct Params(Vec<(String, String)>);

impl Params {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Every value of a field, empty ones too.
    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.iter().filter(move |(other, _)| *other == name).map(|(_, value)| value)
    }

    /// A field's value. A form sends the inputs that were left empty, so those count as missing.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).find(|value| !value.is_empty())
    }

    pub fn require(&self, name: &str) -> Result<&str, Problem> {
        self.get(name).ok_or_else(|| Problem::bad_request(format!("{name} is missing")))
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Problem> {
        let parse = |text: &str| text.parse().map_err(|error| Problem::bad_request(format!("{name}: {error}")));
        self.get(name).map(str::trim).filter(|text| !text.is_empty()).map(parse).transpose()
    }

    pub fn require_parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, Problem> {
        self.parsed(name)?.ok_or_else(|| Problem::bad_request(format!("{name} is missing")))
    }
}

/// A link to one of the dashboard's routes. It is relative, so it works under any prefix, and it displays as ASCII.
#[derive(Clone)]
pub(super) struct Url {
    route: &'static str,
    params: Params,
}

impl Url {
    pub fn to(route: &'static str) -> Self {
        Self { route, params: Params::default() }
    }

    pub fn with_params(mut self, params: &Params) -> Self {
        self.params.append(params.clone());
        self
    }

    /// Sets a field, in place of any values that it had.
    pub fn with(self, name: &str, value: impl Display) -> Self {
        self.without(name).and(name, value)
    }

    pub fn with_some(self, name: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self.without(name), |url, value| url.and(name, value))
    }

    /// Adds a further value of a field.
    pub fn and(mut self, name: &str, value: impl Display) -> Self {
        self.params.0.push((name.into(), value.to_string()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.params.0.retain(|(other, _)| other != name);
        self
    }

    pub fn params(&self) -> &Params {
        &self.params
    }

    pub fn query(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(self.params.iter()).finish()
    }
}

impl Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.params.0.is_empty() { "" } else { "?" };
        write!(f, "./{}{separator}{}", self.route, self.query())
    }
}

impl maud::Render for Url {
    fn render_to(&self, buffer: &mut String) {
        self.to_string().render_to(buffer);
    }
}
