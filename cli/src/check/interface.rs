//! A family against the task interfaces and the roles, which `interfaces.json` defines.

use super::Report;
use super::sampler::{Case, trace_with};
use crate::console::{items, members, plain};
use crate::task::Task;
use anyhow::{Result, bail, ensure};
use rillet_rs::{Data, Sampler};
use serde_json::Value as Json;
use std::sync::LazyLock;

static DEFINITIONS: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("interfaces.json")).expect("interfaces.json is valid"));

/// The interface of the tasks of this name, followed by any that it extends.
fn interfaces(task: &str) -> impl Iterator<Item = &'static Json> {
    let named =
        |task: &str| items(&DEFINITIONS["interfaces"]).find(|one| items(&one["tasks"]).any(|name| name == task));
    std::iter::successors(named(task), move |interface| named(interface["extends"].as_str()?))
}

pub fn exists(task: &str) -> bool {
    interfaces(task).next().is_some()
}

fn verdict(faults: Vec<String>) -> Result<()> {
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

/// The faults of a task's options, updates and outputs. An output's type is only known when it is read.
fn schema_faults(interface: &Json, schema: &Json) -> Vec<String> {
    let mut faults = Vec::new();
    for (section, noun) in [("options", "option"), ("updates", "update"), ("outputs", "output")] {
        for (name, wanted) in members(&interface[section]) {
            match schema[section].get(name) {
                None if wanted["must"] == true => faults.push(format!("it lacks the {noun} `{name}`")),
                Some(found) if section != "outputs" && found["type"] != wanted["type"] => faults.push(format!(
                    "the {noun} `{name}` is {}, and must be {}",
                    plain(&found["type"]),
                    plain(&wanted["type"])
                )),
                _ => {}
            }
        }
    }
    faults
}

fn description_faults(entries: &Json, description: &Json, owner: &str) -> Vec<String> {
    let fault = |(name, wanted): (&String, &Json)| {
        let (value, kind) = (&description[name], plain(&wanted["type"]));
        let is_right = match kind.as_str() {
            _ if value.is_null() => wanted["must"] != true,
            "int" => value.as_u64().is_some_and(|number| number > 0 || wanted["must"] != true),
            "string" => value.is_string(),
            "list" => value.is_array(),
            _ => value.is_object(),
        };
        (!is_right).then(|| format!("the {owner}'s description needs the {kind} `{name}`, and has {value}"))
    };
    members(entries).filter_map(fault).collect()
}

/// Checks the entries that a task's interface gives its sampler's or its cache's description.
pub fn check_description(task: Task, description: &Json) -> Result<()> {
    let owner = plain(&task.schema["kind"]);
    verdict(
        interfaces(task.name).flat_map(|one| description_faults(&one["description"], description, &owner)).collect(),
    )
}

fn interface_faults(task: Task) -> Vec<String> {
    let mut faults = description_faults(&DEFINITIONS["model"], task.model, "model");
    for interface in interfaces(task.name) {
        if task.schema["kind"] != interface["kind"] {
            return vec![format!("a task of this name must be of the kind {}", interface["kind"])];
        }
        let lacking = items(&interface["needs"]).map(plain).filter(|name| Task::find(task.model, name).is_none());
        faults.extend(lacking.map(|name| format!("the family lacks the task `{name}`")));
        faults.extend(schema_faults(interface, task.schema));
        faults.extend(description_faults(&interface["model"], task.model, "model"));
        for (name, wanted) in members(&interface["helpers"]) {
            let of_helper = Task::find(task.model, name).map(|helper| schema_faults(wanted, helper.schema));
            faults.extend(of_helper.into_iter().flatten().map(|fault| format!("in the task `{name}`, {fault}")));
        }
    }
    let required =
        members(&task.schema["options"]).filter(|(name, spec)| spec["required"] == true && *name != "prompt");
    faults.extend(required.map(|(name, _)| format!("it requires `{name}`, and only `prompt` may be required")));
    faults
}

fn role_faults(task: Task) -> Vec<String> {
    let (options, roles, mut faults) = (&task.schema["options"], &DEFINITIONS["roles"], Vec::new());
    for (name, spec) in members(options) {
        // An option's name is its role only in a task that has an interface.
        let by_name =
            (exists(task.name) && task.role(name) == Some(name) && roles.get(name).is_some()).then_some(name.as_str());
        let Some(role) = spec["role"].as_str().or(by_name) else { continue };
        let Some(wanted) = roles.get(role) else {
            let known: Vec<&str> = members(roles).map(|(name, _)| name.as_str()).collect();
            faults.push(format!("`{name}` has the unknown role `{role}` (the roles are {})", known.join(", ")));
            continue;
        };
        if spec["type"] != wanted["type"] {
            faults.push(format!(
                "`{name}` is {}, and the role `{role}` needs {}",
                plain(&spec["type"]),
                plain(&wanted["type"])
            ));
        }
        if let Some(other) = task.role(role).filter(|other| other != name) {
            faults.push(format!("`{other}` and `{name}` both have the role `{role}`"));
        }
        let not_lists = items(&spec["clears"]).map(plain).filter(|list| options[list]["type"] != "list");
        faults.extend(not_lists.map(|list| format!("`{name}` clears `{list}`, which is no list option of the task")));
    }
    faults
}

/// The checks that need only the model's description.
pub fn check_schema(task: Task, title: &str, report: &mut Report) -> Result<()> {
    if exists(task.name) {
        report.record(&format!("{title} declares its interface"), verdict(interface_faults(task)))?;
    }
    let is_marked = members(&task.schema["options"]).any(|(_, spec)| !spec["role"].is_null());
    let is_named = exists(task.name) && members(&DEFINITIONS["roles"]).any(|(role, _)| task.role(role).is_some());
    if is_marked || is_named {
        report.record(&format!("{title} has valid roles"), verdict(role_faults(task)))?;
    }
    Ok(())
}

/// Reads an output, and checks the type that the interface gives it. Returns its shape.
fn read_output(task: Task, sampler: &mut Sampler, name: &str) -> Result<Vec<usize>> {
    let Some(wanted) = interfaces(task.name).find_map(|interface| interface["outputs"].get(name)) else {
        bail!("a step reports `{name}` as ready, which is no output of the interface");
    };
    let tensor = sampler.read(name)?;
    match (tensor.data(), wanted["type"].as_str()) {
        (Data::F32(_), Some("f32")) => {}
        (Data::U8(bytes), Some("u8")) => {
            ensure!(str::from_utf8(bytes).is_ok(), "`{name}` is not whole UTF-8 characters")
        }
        _ => bail!("`{name}` must be {}", plain(&wanted["type"])),
    }
    Ok(tensor.shape().to_vec())
}

/// Runs a sampler, and reads what a client of its interface would.
pub fn check_run(task: Task, case: &Case) -> Result<()> {
    let mut sampler = case.sampler()?;
    check_description(task, &sampler.describe()?)?;
    trace_with(&mut sampler, |sampler| {
        let step = sampler.step()?;
        match (task.name, step.ready) {
            ("text", _) => drop(read_output(task, sampler, "text")?),
            ("image", _) if step.done => drop(read_output(task, sampler, "latents")?),
            ("image", _) | (_, None) => {}
            (_, Some(name)) => {
                let shape = read_output(task, sampler, name)?;
                ensure!(
                    shape.first() == Some(&step.count),
                    "`{name}` is {shape:?}, and its step's `count` is {}",
                    step.count
                );
            }
        }
        Ok(step)
    })?;
    check_description(task, &sampler.describe()?)
}
