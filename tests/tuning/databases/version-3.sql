BEGIN TRANSACTION;
CREATE TABLE kiln_measurements (
	study INTEGER NOT NULL,
	number INTEGER NOT NULL,
	step BIGINT NOT NULL,
	revision BIGINT NOT NULL,
	value JSON NOT NULL,
	PRIMARY KEY (study, number, step),
	FOREIGN KEY(study) REFERENCES kiln_studies (id)
);
INSERT INTO "kiln_measurements" VALUES(1,0,0,7,2);
INSERT INTO "kiln_measurements" VALUES(1,0,1,8,1);
CREATE TABLE kiln_queue (
	id INTEGER NOT NULL,
	study INTEGER NOT NULL,
	first_attempt INTEGER,
	params JSON NOT NULL,
	deaths INTEGER NOT NULL,
	PRIMARY KEY (id),
	FOREIGN KEY(study) REFERENCES kiln_studies (id)
);
INSERT INTO "kiln_queue" VALUES(3,1,NULL,'{"lr": 0.001, "kind": "adam"}',0);
CREATE TABLE kiln_receipts (
	study INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	answer JSON NOT NULL,
	made DOUBLE NOT NULL,
	PRIMARY KEY (study, "key"),
	FOREIGN KEY(study) REFERENCES kiln_studies (id)
);
CREATE TABLE kiln_studies (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	spec JSON NOT NULL,
	revision BIGINT NOT NULL,
	started_trials INTEGER NOT NULL,
	lost_trials INTEGER NOT NULL,
	playground_until DOUBLE NOT NULL,
	is_wanted BOOLEAN NOT NULL,
	created DOUBLE NOT NULL, uid TEXT DEFAULT '' NOT NULL, stops INTEGER DEFAULT '0' NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (name)
);
INSERT INTO "kiln_studies" VALUES(1,'kept','{"space": {"lr": {"kind": "Float", "conditions": {}, "low": 0.0001, "high": 1, "log": true}, "kind": {"kind": "Choice", "conditions": {}, "values": ["sgd", "adam"]}, "momentum": {"kind": "Float", "conditions": {"kind": ["sgd"]}, "low": 0, "high": 1, "log": false}}, "goal": "minimize", "seed": 0, "definition": {"function": "train", "arguments": {"epochs": ["2"], "data": ["#ae3a282e60ee41f7"]}, "given": ["data"], "settings": {"the policy": "#dce36b050fe70c84", "the stopping rule": "None", "the priors": "#902bb9ee12df8ebf", "the function''s code": "#1cfaecb6a81906dd", "the function''s object": "None"}}}',14,2,0,0.0,0,1.79875145901493620876e+09,'eed11481a15b403daef6ed04ca5171ee',0);
CREATE TABLE kiln_trials (
	study INTEGER NOT NULL,
	number INTEGER NOT NULL,
	revision BIGINT NOT NULL,
	state TEXT NOT NULL,
	params JSON NOT NULL,
	deaths INTEGER NOT NULL,
	stop_requested BOOLEAN NOT NULL,
	touched DOUBLE NOT NULL,
	started DOUBLE NOT NULL,
	value JSON,
	note TEXT,
	worker TEXT,
	first_attempt INTEGER,
	lease DOUBLE,
	ended DOUBLE, tag TEXT, in_outage BOOLEAN DEFAULT 0 NOT NULL, reports BIGINT DEFAULT '0' NOT NULL, seconds DOUBLE DEFAULT '0' NOT NULL, attrs JSON DEFAULT '{}' NOT NULL, metrics JSON DEFAULT '{}' NOT NULL,
	PRIMARY KEY (study, number),
	FOREIGN KEY(study) REFERENCES kiln_studies (id)
);
INSERT INTO "kiln_trials" VALUES(1,0,14,'completed','{"lr": 0.01, "kind": "sgd", "momentum": 0.5}',0,0,1.79875145907975363731e+09,1.79875145906053566929e+09,1,NULL,NULL,NULL,60.0,1.79875145907975363731e+09,'ec05c940',0,2,1.9217967987060546875e-02,'{"data": "toy"}','{"size": 3.0}');
INSERT INTO "kiln_trials" VALUES(1,1,11,'infeasible','{"lr": 0.1, "kind": "adam"}',0,0,1.79875145909293246261e+09,1.79875145908967757225e+09,NULL,'diverged',NULL,NULL,60.0,1.79875145909293246261e+09,'3eae8bfc',0,0,3.25489044189453125e-03,'{}','{}');
CREATE TABLE kiln_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT kiln_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "kiln_version" VALUES('3');
CREATE INDEX kiln_receipts_by_age ON kiln_receipts (study, made);
CREATE INDEX kiln_trials_by_revision ON kiln_trials (study, revision);
CREATE INDEX kiln_trials_by_state ON kiln_trials (study, state);
CREATE INDEX kiln_measurements_by_revision ON kiln_measurements (study, revision);
COMMIT;
