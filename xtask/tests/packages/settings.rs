//! A key that claims an effect has a test.

use std::process::Command;

use anyhow::Result;

use crate::outside::root;

#[test]
fn each_key_with_an_effect_is_set_by_a_test_of_the_library() -> Result<()> {
    let mut untested = Vec::new();
    for key in xlio_config::keys()
        .iter()
        .filter(|key| key.no_effect().is_none())
    {
        // By its variable, or by a tail of its name that names no other key.
        let tails = key
            .name()
            .match_indices('.')
            .map(|(dot, _)| &key.name()[dot + 1..]);
        let is_unique = |tail: &&str| {
            let ending = format!(".{tail}");
            xlio_config::keys()
                .iter()
                .filter(|it| it.name().ends_with(&ending))
                .count()
                == 1
        };
        let names = tails
            .filter(is_unique)
            .chain([key.name()])
            .chain(key.variable());
        let mut search = Command::new("grep");
        search
            .current_dir(root())
            .arg("-rqwF")
            .args(names.flat_map(|name| ["-e", name]));
        if !search
            .args(["tests", "xlio-preload/cli/tests"])
            .status()?
            .success()
        {
            untested.push(key.name().to_owned());
        }
    }
    assert!(untested.is_empty(), "{untested:#?}");
    Ok(())
}
