//! As much of `ovsdb-server` as the agent's transactions need.

use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::{Atom, Batch, Datum, Replica, Uuid};
use serde_json::{Value, json};

pub(super) type Columns = BTreeMap<String, Datum>;

/// Rows of these tables last without a reference to them.
const ROOT_TABLES: [&str; 3] = ["Open_vSwitch", "QoS", "Queue"];

#[derive(Debug, Clone)]
pub(super) struct Database {
    pub(super) rows: BTreeMap<Uuid, (String, Columns)>,
}

impl Database {
    pub(super) fn new() -> Self {
        Self { rows: [(Uuid::from_u128(1), ("Open_vSwitch".into(), Columns::new()))].into() }
    }

    pub(super) fn replica(&self) -> Replica {
        let mut tables = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (id, (table, columns)) in &self.rows {
            tables.entry(table).or_default().insert(id, BTreeMap::from([("initial", columns)]));
        }
        let mut replica = Replica::default();
        replica.apply(&serde_json::to_string(&tables).unwrap()).unwrap();
        replica
    }

    pub(super) fn commit(&mut self, mut batch: Batch) {
        for operation in json!(batch.transaction()).as_array().unwrap() {
            self.execute(operation);
        }
        loop {
            let values = self.rows.values().flat_map(|(_, columns)| columns.values());
            let referred: BTreeSet<_> = values.flat_map(references).collect();
            let before = self.rows.len();
            self.rows.retain(|id, (table, _)| {
                referred.contains(id) || ROOT_TABLES.contains(&table.as_str())
            });
            if self.rows.len() == before {
                break;
            }
        }
        let ports = self.rows.values().filter(|(table, _)| table == "Port");
        let names: Vec<_> = ports.map(|(_, columns)| json!(columns["name"]).to_string()).collect();
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len(), "two ports have one name");
    }

    fn execute(&mut self, operation: &Value) {
        let (kind, table) =
            (operation["op"].as_str().unwrap(), operation["table"].as_str().unwrap());
        let row = || parse::<Columns>(&operation["row"]);
        if kind == "insert" {
            self.rows.insert(parse(&operation["uuid"]), (table.into(), row()));
            return;
        }
        let conditions: Vec<(String, String, Datum)> = parse(&operation["where"]);
        self.rows.retain(|&id, (own_table, columns)| {
            let holds = |(column, _, wanted): &(String, String, Datum)| match column.as_str() {
                "_uuid" => references(wanted).eq([id]),
                _ => columns
                    .get(column)
                    .is_some_and(|it| references(it).any(|id| references(wanted).eq([id]))),
            };
            if own_table != table || !conditions.iter().all(holds) {
                return true;
            }
            match kind {
                "update" => columns.extend(row()),
                "mutate" => {
                    let mutations: Vec<(String, String, Datum)> = parse(&operation["mutations"]);
                    mutations.into_iter().for_each(|mutation| mutate(columns, mutation));
                }
                other => assert_eq!(other, "delete"),
            }
            kind != "delete"
        });
    }
}

fn mutate(columns: &mut Columns, (column, mutator, operand): (String, String, Datum)) {
    let result = match (columns.remove(&column), mutator.as_str(), operand) {
        (None, "insert", operand) => operand,
        (None, "delete", _) => return,
        (Some(Datum::Set(mut set)), mutator, Datum::Set(members)) => {
            set.retain(|member| !members.contains(member));
            set.extend(members.into_iter().filter(|_| mutator == "insert"));
            Datum::Set(set)
        }
        (Some(Datum::Map(mut map)), "delete", Datum::Set(keys)) => {
            map.retain(|(key, _)| !keys.contains(key));
            Datum::Map(map)
        }
        (Some(Datum::Map(mut map)), "insert", Datum::Map(mut pairs)) => {
            pairs.retain(|(key, _)| map.iter().all(|(held, _)| held != key));
            map.extend(pairs);
            Datum::Map(map)
        }
        other => panic!("no such mutation is simulated: {other:?}"),
    };
    columns.insert(column, result);
}

fn references(datum: &Datum) -> impl Iterator<Item = Uuid> {
    let atoms: Vec<_> = match datum {
        Datum::Set(atoms) => atoms.iter().collect(),
        Datum::Map(pairs) => pairs.iter().map(|(_, value)| value).collect(),
        _ => Vec::new(),
    };
    atoms.into_iter().filter_map(|atom| if let Atom::Uuid(id) = atom { Some(*id) } else { None })
}

fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}
