-- Whether the adapter covers the experts of a mixture. Release 0.1 never adapted them.
ALTER TABLE _experiment ADD COLUMN lora_experts boolean;
