//! Rules as text: the statements of a rule file, and the groups of the JSON form.

use std::fmt;

use config::{Map, Value, ValueKind};
use serde_json::json;

use super::{Endpoint, Role, Rule, RuleGroup};
use crate::Error;
use crate::error::quoted;
use crate::spec::Spec;
use crate::value::{Invalid, Setting, Shape, shown, text};

const ROLES: [(&str, Role); 5] = [
    ("tcp_server", Role::TcpServer),
    ("tcp_client", Role::TcpClient),
    ("udp_receiver", Role::UdpReceiver),
    ("udp_sender", Role::UdpSender),
    ("udp_connect", Role::UdpConnect),
];

impl Rule {
    fn parse(statement: &str) -> Result<Self, String> {
        let lower = statement.to_ascii_lowercase();
        let mut words = lower.split_whitespace();
        let (Some("use"), Some(transport), Some(role)) = (words.next(), words.next(), words.next())
        else {
            return Err(format!(
                "{} is not `use xlio|os ROLE ADDRESS:PORTS`",
                quoted(statement)
            ));
        };
        let accelerate = match transport {
            "os" => false,
            "xlio" | "vma" | "sdp" | "sa" | "*" => true,
            _ => {
                return Err(format!(
                    "{} is not a transport; allowed: xlio, os",
                    quoted(transport)
                ));
            }
        };
        let &(_, role) = ROLES
            .iter()
            .find(|(name, _)| *name == role)
            .ok_or_else(|| {
                let allowed = ROLES.map(|(name, _)| name).join(", ");
                format!("{} is not a role; allowed: {allowed}", quoted(role))
            })?;
        // Blanks may surround punctuation, but joining "80 443" would make another port of it.
        let mut addresses = String::new();
        for word in words {
            let punctuation = [':', '/', '-'];
            if !(addresses.is_empty()
                || addresses.ends_with(punctuation)
                || word.starts_with(punctuation))
            {
                return Err(format!("unexpected {} after the address", quoted(word)));
            }
            addresses.push_str(word);
        }
        let (first, rest) = Endpoint::parse(&addresses)?;
        let second = match rest.map(Endpoint::parse).transpose()? {
            Some((_, Some(extra))) => {
                return Err(format!("unexpected {} after two addresses", quoted(extra)));
            }
            second => second.map(|(endpoint, _)| endpoint),
        };
        Ok(Self {
            accelerate,
            role,
            first,
            second,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = if self.accelerate { "xlio" } else { "os" };
        write!(
            f,
            "use {transport} {} {}",
            ROLES[self.role as usize].0, self.first
        )?;
        self.second.map_or(Ok(()), |second| write!(f, ":{second}"))
    }
}

/// Turns a rule file into the JSON form, with each statement's line as its origin.
pub(crate) fn rule_file(path: &str, contents: &str) -> Result<Value, Error> {
    let mut groups: Vec<(String, &str, &str, Vec<Value>)> = Vec::new();
    for (index, line) in contents.lines().enumerate() {
        let origin = || format!("{path}:{}", index + 1);
        let statement = line.split('#').next().unwrap_or(line).trim();
        let mut words = statement.split_whitespace();
        match words.next().map(str::to_ascii_lowercase).as_deref() {
            // Upstream parses `log` statements and does nothing with them.
            None | Some("log") => {}
            Some("application-id") => match (words.next(), words.next(), words.next()) {
                (Some(program), Some(id), None) => groups.push((origin(), program, id, Vec::new())),
                _ => return Err(Error::new(origin(), "expected `application-id PROGRAM ID`")),
            },
            Some("use") => {
                let action = Value::new(Some(&origin()), statement);
                match groups.last_mut() {
                    Some((.., actions)) => actions.push(action),
                    None => groups.push((origin(), "*", "*", vec![action])),
                }
            }
            Some(_) => {
                let message = format!(
                    "{} is not a statement; allowed: application-id, use (a JSON file starts with {{)",
                    quoted(statement)
                );
                return Err(Error::new(origin(), message));
            }
        }
    }
    let groups = groups.into_iter().map(|(origin, program, id, actions)| {
        let members = [
            ("name", program.into()),
            ("id", id.into()),
            ("actions", ValueKind::Array(actions)),
        ];
        let members =
            members.map(|(name, kind)| (name.to_owned(), Value::new(Some(&origin), kind)));
        Value::new(Some(&origin), ValueKind::Table(Map::from_iter(members)))
    });
    Ok(Value::new(
        Some(&path.to_owned()),
        ValueKind::Array(groups.collect()),
    ))
}

/// The groups of a [`rule_file`].
pub(crate) fn groups(file: &Value) -> Result<Vec<RuleGroup>, Error> {
    let mistake = |invalid| match invalid {
        Invalid::Part { origin, message } => Error::new(origin.unwrap_or_default(), message),
        _ => Error::new(file.origin().unwrap_or_default(), "expected rules"),
    };
    let groups = file.clone().into_array().unwrap_or_default();
    groups
        .iter()
        .map(|raw| group(raw).map_err(mistake))
        .collect()
}

fn part_text(raw: &Value) -> Result<&str, Invalid> {
    text(raw).map_err(|_| Invalid::part(raw, format!("expected text, not {}", shown(raw))))
}

fn group(raw: &Value) -> Result<RuleGroup, Invalid> {
    let ValueKind::Table(members) = &raw.kind else {
        return Err(Invalid::part(
            raw,
            "a group is an object with name, id and actions",
        ));
    };
    let known = ["name", "id", "actions"];
    if let Some((name, value)) = members
        .iter()
        .find(|(name, _)| !known.contains(&name.as_str()))
    {
        let message = format!(
            "unknown member {}; allowed: name, id, actions",
            quoted(name)
        );
        return Err(Invalid::part(value, message));
    }
    let member = |name| match members.get(name).map_or(Ok("*"), part_text)?.trim() {
        "" => Err(Invalid::part(
            raw,
            format!("an empty {name} matches nothing; * matches all"),
        )),
        text => Ok(text),
    };
    let program = glob::Pattern::new(member("name")?)
        .map_err(|error| Invalid::part(raw, format!("bad program pattern: {}", error.msg)))?;
    let Some(ValueKind::Array(actions)) = members.get("actions").map(|actions| &actions.kind)
    else {
        return Err(Invalid::part(
            raw,
            "a group needs actions, a list of `use` statements",
        ));
    };
    let rule = |action| Rule::parse(part_text(action)?).map_err(|why| Invalid::part(action, why));
    let rules = actions.iter().map(rule).collect::<Result<_, _>>()?;
    Ok(RuleGroup {
        program,
        id: member("id")?.to_owned(),
        rules,
    })
}

impl Setting for Vec<RuleGroup> {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        let ValueKind::Array(groups) = &raw.kind else {
            return Err(Invalid::NotAllowed);
        };
        *self = groups.iter().map(group).collect::<Result<_, _>>()?;
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Rules
    }

    fn to_json(&self) -> serde_json::Value {
        let group = |group: &RuleGroup| {
            let actions: Vec<_> = group.rules.iter().map(Rule::to_string).collect();
            json!({ "name": group.program.as_str(), "id": group.id, "actions": actions })
        };
        self.iter().map(group).collect()
    }
}
